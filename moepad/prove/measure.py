"""Builds one layer for every rank, runs it, and compares it with the reference."""

import gc
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from moepad.guard.verdict import judge_built
from moepad.harness import modes
from moepad.harness.oracle import spotlight, weights
from moepad.harness.poison import poison_gpu_allocator
from moepad.harness.process.groups import describe_error
from moepad.harness.turns import Turns
from moepad.preflight.inputs.layout import Layout
from moepad.prove.results import LIMITS, UNKNOWN, Measurement
from moepad.prove.routed import RoutedSubject
from moepad.prove.shared_expert import MlpSubject
from moepad.prove.survey import Block
from moepad.shared import fix_log
from moepad.shared.errors import UndeterminedError

Subject = RoutedSubject | MlpSubject
_DECODE, _PREFILL = (1, 7), 512


class Batch(NamedTuple):
    mode: str
    states: torch.Tensor
    logits: torch.Tensor


class LayerRun:
    """One layer in one layout. `stage` says how far it got."""

    def __init__(
        self, block: Block, kind: type[Subject], config: Any, device: torch.device, layout: Layout
    ) -> None:
        self._block, self._kind, self._config, self._device = block, kind, config, device
        self._layout, self.stage = layout, "build"
        self.used_decode_kernel = False
        self._turns = Turns(config, device, layout.tp, layout.dp, layout.pcp)

    def build(self) -> Subject:
        from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

        if self._device.type != "cpu":
            poison_gpu_allocator(self._device)
        with self._device:
            built = self._turns.each(lambda _: self._block.build())
            for block in built:  # which also says where weights that are quantised at load go
                record_metadata_for_reloading(block)
        self.subject = self._kind(self._block, built, self._turns, self._config, self._device)
        return self.subject

    def refusal(self) -> str:
        """Why the guard would not start a server with this layer, if it would not."""
        modules = self.subject.modules()
        found = self._turns.each(lambda place: judge_built(self._config, modules[place]))
        return next((each.words for each in found if each.fatal), "")

    def load(self) -> None:
        from vllm.model_executor.model_loader.reload import finalize_layerwise_processing
        from vllm.model_executor.model_loader.utils import process_weights_after_loading

        self.stage = "load"
        self.subject.load()
        self.stage, modules = "process", self.subject.modules()

        def process(place: int) -> None:
            # A padded layer that is quantised at load never looks full, and waits for this.
            finalize_layerwise_processing(modules[place], self._config.model_config)
            process_weights_after_loading(modules[place], self._config.model_config, self._device)

        self._turns.each(process)
        self.stage = "run"

    @property
    def _copies(self) -> int:
        """How many ranks get the same tokens."""
        return 1 if self.subject.splits_tokens else self._layout.tp

    def batches(self) -> Iterator[Batch]:
        subject, device = self.subject, self._device
        parts, generator = self._turns.count // self._copies, torch.Generator("cpu").manual_seed(0)

        def plain(tokens: int) -> torch.Tensor:
            states = weights.grid_states(tokens, subject.hidden, generator)
            return states.to(device) * weights.INPUT_STEP

        def batch(mode: str, states: torch.Tensor, targets: torch.Tensor) -> Batch:
            places = (torch.arange(subject.choices) - targets[:, None]) % subject.choices
            logits = torch.where(places == 0, 3.0, places * -0.25).to(device, subject.logits_dtype)
            return Batch(mode, states.to(self._config.model_config.dtype), logits)

        aimed, targets = subject.spotlights()
        states = torch.cat([aimed, spotlight.on_hidden(subject.hidden, device)])
        size = max(_PREFILL // parts, 8) * parts
        states = torch.cat([states, plain(-len(states) % size)])
        targets = torch.cat([targets, torch.arange(len(states) - len(targets))])
        for start in range(0, len(states), size):
            yield batch("eager", states[start : start + size], targets[start : start + size])
        graph = [("graph", _DECODE[-1])] if device.type != "cpu" else []
        small = (*(("eager", tokens) for tokens in _DECODE), *graph)
        for mode, tokens in small:
            yield batch(mode, plain(tokens * parts), torch.arange(tokens * parts))
        if not (graph and parts == 1 and isinstance(subject, RoutedSubject)):
            return
        if most := subject.use_decode_kernel():
            self.used_decode_kernel = True
            for mode, tokens in small:
                yield batch(mode, plain(tokens), torch.arange(tokens))
            spotlit, targets = states[: len(aimed)], targets[: len(aimed)]
            for own in zip(spotlit.split(most), targets.split(most), strict=True):
                yield batch("eager", *own)
            for part in (slice(2), slice(-2, None)):  # so few tokens take another kernel
                yield batch("eager", spotlit[part], targets[part])

    def run(self, batch: Batch) -> torch.Tensor:
        parts = self._turns.count // self._copies
        states, logits = batch.states.chunk(parts), batch.logits.chunk(parts)
        tokens = (len(states[0]) * self._layout.tp // self._copies,) * self._layout.dp

        def call(place: int) -> torch.Tensor:
            layer, part = modes.MODES[batch.mode](self.subject.ranks[place]), place // self._copies
            return layer(states[part].clone(), logits[part], tokens).float()

        return torch.cat(self._turns.together(call)[:: self._copies])


def _activation_bits(subject: Subject) -> int:
    dtype = str(subject.activation_dtype() or "")
    # AITER quantises activations without vLLM's knowledge; and weights quantised at load are
    # rounded.
    if "fp4" in dtype or (torch.version.hip and subject.encoding.values == "fp4"):
        return 4
    if subject.encoding.values == "float" and "Unquantized" not in type(subject.method).__name__:
        return 4
    return 8 if dtype or (torch.version.hip and subject.encoding.values != "float") else 16


def _worst(output: torch.Tensor, expected: torch.Tensor) -> tuple[float, str]:
    """The largest relative error of any token or, in a large batch, of any run of columns."""
    wrong = output - expected
    errors = wrong.norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
    found = [(float(errors.max()), f"token {int(errors.argmax())}")]
    if len(output) >= _PREFILL // 2:
        runs = [
            [part.norm() for part in whole.split(spotlight.SPAN, 1)] for whole in (wrong, expected)
        ]
        errors = torch.stack(runs[0]) / torch.stack(runs[1])
        found.append((float(errors.max()), f"columns from {int(errors.argmax()) * spotlight.SPAN}"))
    return max(found)


def _compare(trial: LayerRun, predict: Callable[[Batch], torch.Tensor], found: Measurement) -> None:
    found.limit, worst, where = LIMITS[_activation_bits(trial.subject)], 0.0, ""
    for batch in trial.batches():
        output, place = trial.run(batch), f"{batch.mode}, batch of {len(batch.states)}"
        expected, found.runs = predict(batch), found.runs + 1
        if output.shape != expected.shape:
            found.kind, found.detail = "wrong", f"shape {tuple(output.shape)} ({place})"
            return
        if not output.isfinite().all():
            found.nan_runs += 1
        elif (error := _worst(output, expected))[0] > worst:
            worst, where = error[0], f"{error[1]}, {place}"
    if found.nan_runs:
        found.kind, found.detail = "nan", f"NaN in {found.nan_runs} of {found.runs} batches"
    elif worst > found.limit:
        found.kind, found.detail, found.max_error = "wrong", f"off by {worst:.1%} ({where})", worst
    else:
        found.kind, found.detail, found.max_error = "ok", f"within {worst:.1%}", worst


def _needs_peers(error: Exception) -> bool:
    """A step that calls torch's collectives itself, past vLLM's groups, cannot run in turn."""
    return "torch/distributed" in traceback.extract_tb(error.__traceback__)[-1].filename


def _unsharded(start: Callable[[Layout], LayerRun]) -> LayerRun:
    try:
        trial = start(Layout())
        trial.build()
        trial.load()
    except Exception as error:
        raise UndeterminedError(
            "the reference lacks this activation, and the unsharded layer fails: "
            f"{describe_error(error)}"
        ) from error
    return trial


def measure(
    block: Block, kind: type[Subject], config: Any, device: torch.device, layout: Layout
) -> Measurement:
    from vllm.v1.worker import workspace

    began, found, start = (
        time.monotonic(),
        Measurement("error", ""),
        partial(LayerRun, block, kind, config, device),
    )
    gc.collect()
    workspace.reset_workspace_manager()
    workspace.init_workspace_manager(device)
    fix_log.begin_engine()
    trial = start(layout)
    try:
        subject = trial.build()
        found.format, refusal = str(subject.encoding), trial.refusal()
        trial.load()
        found.kernel = subject.kernel()
        if subject.activation.known:
            found.reference = "plain"
            _compare(trial, lambda batch: subject.predict(batch.states, batch.logits), found)
        elif layout.ranks == 1:
            raise UndeterminedError(
                f"the reference lacks the activation {subject.activation.name}, and this layer is "
                "the unsharded one"
            )
        else:
            found.reference = "unsharded"
            _compare(trial, _unsharded(start).run, found)
        if trial.used_decode_kernel:
            found.kernel += ", and the decode kernel"
        if refusal and found.kind == "ok":
            raise fix_log.RefusedError(f"moepad: guard: {refusal}")
        trial.stage = "done"
    except Exception as error:
        unknown = isinstance(error, UndeterminedError) or _needs_peers(error)
        found.kind = UNKNOWN if unknown else "error"
        found.detail = str(error) if unknown else describe_error(error)
        found.log = traceback.format_exc()[-6000:]
    found.stage, found.seconds = trial.stage, round(time.monotonic() - began, 1)
    found.add_status(fix_log.engine.snapshot())
    return found
