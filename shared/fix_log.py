"""What each fix has done for an engine, and the log lines that say so."""

import logging
from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn, TypeVar

from moepad.shared.fix import Fault
from moepad.shared.judgement import BROKEN, NOT_RUN, Judgement
from moepad.shared.registry import FIX_IDS
from moepad.shared.settings import DISABLE

# Only loggers under `vllm.` print INFO in a server.
logger = logging.getLogger("vllm.moepad")

T = TypeVar("T")


class RefusedError(RuntimeError):
    """The engine must not start like this."""


@dataclass
class FixRecord:
    hook: str = "not-loaded"
    """not-loaded, disabled, installed or unrecognised. Installed does not mean it took effect."""
    problem: str = ""
    patched: bool = False
    """Whether its wrappers are at work, as they still are after one layer that it cannot read."""
    layers: set[Hashable] = field(default_factory=set)
    effects: list[str] = field(default_factory=list)
    committed: bool = False
    """Whether it has lifted one of vLLM's checks or changed a size. Any doubt then stops vLLM."""
    needed_for: Fault | None = None
    """What the guard relies on it to mend. Any doubt then stops vLLM too."""


@dataclass
class GuardRecord:
    verdict: str = NOT_RUN
    findings: list[str] = field(default_factory=list)
    proof: str = NOT_RUN


@dataclass
class EngineRecord:
    """What this process knows of one engine."""

    fixes: dict[str, FixRecord]
    guard: GuardRecord = field(default_factory=GuardRecord)
    judgements: list[Judgement] = field(default_factory=list)
    """Those that the guard has logged."""
    on_reload: dict[str, Fault] = field(default_factory=dict)
    """By fix, the faults that a reload would bring out."""
    zero_fill: dict[str, str] = field(default_factory=dict)
    """The latest finding for each checked layer: clean, dummy, or the dirty tensors."""
    padding_bytes: dict[str, int] = field(default_factory=dict)
    """What each loaded MoE layer spends on padding."""
    dummy_weights: bool = False
    refusal: str = ""
    """Why the model, or the weights that it now holds, must not be served."""

    def snapshot(self) -> dict[str, Any]:
        return {
            "fixes": [
                {
                    "id": fix_id,
                    "hook": fix.hook,
                    "problem": fix.problem,
                    "layers": len(fix.layers),
                    "effects": list(fix.effects),
                }
                for fix_id, fix in self.fixes.items()
            ],
            "zero_fill": dict(self.zero_fill),
            "padding_bytes": sum(self.padding_bytes.values()),
            "dummy_weights": self.dummy_weights,
            "guard": asdict(self.guard),
        }


engine = EngineRecord({fix_id: FixRecord() for fix_id in FIX_IDS})
"""That of the engine which is being built or updated. A process seldom has a second."""
listeners: list[Callable[[], None]] = []


def turn_to(record: EngineRecord) -> None:
    global engine
    engine = record


def begin_engine() -> EngineRecord:
    """The new record keeps only the state of each fix's hooks, which belong to the process."""
    hooks = {name: FixRecord(x.hook, x.problem, x.patched) for name, x in engine.fixes.items()}
    turn_to(EngineRecord(hooks))
    return engine


def changed() -> None:
    for listener in listeners:
        listener()


def note_zero_fill(layer_name: str, finding: str) -> None:
    engine.zero_fill[layer_name] = finding
    changed()


def took_effect(fix_id: str, layer: Hashable, message: str) -> None:
    """Count `layer` as mended. Layers of the same sizes share one log line."""
    fix = engine.fixes[fix_id]
    if layer in fix.layers and message in fix.effects:
        return
    fix.layers.add(layer)
    if message not in fix.effects:
        fix.effects.append(message)
        logger.info("moepad: %s took effect: %s", fix_id, message)
    changed()


def commit(fix_id: str) -> None:
    engine.fixes[fix_id].committed = True


def is_installed(fix_id: str) -> bool:
    return fix_id in engine.fixes and engine.fixes[fix_id].hook == "installed"


def is_patched(fix_id: str) -> bool:
    return fix_id in engine.fixes and engine.fixes[fix_id].patched


def refuse_weights(fix_id: str, message: str) -> NoReturn:
    """Refuses weights that are in the model already. vLLM outlives a failed update, and would
    serve."""
    engine.refusal = f"moepad: {message}"
    engine.guard.verdict = BROKEN
    engine.guard.findings = sorted({*engine.guard.findings, fix_id})
    changed()
    raise RefusedError(engine.refusal)


def ways_round(fix_id: str, fault: Fault) -> str:
    """What an operator can do about a fault whose fix does not know this vLLM."""
    cure = f"{fault.cure}, or install" if fault.cure else "Install"
    return (
        f"{cure} a vllm-moepad that knows this vLLM. "
        f"{DISABLE}={fix_id} starts the server regardless."
    )


def unrecognised(fix_id: str, problem: str, fault: Fault | None = None) -> None:
    """This vLLM is not what the fix expects. That stops a model with a `fault`, and no other."""
    fix = engine.fixes[fix_id]
    repeated = fix.problem == problem
    fix.hook, fix.problem = "unrecognised", problem
    changed()
    if fix.committed:
        raise RefusedError(
            f"moepad: {fix_id} has changed this model's sizes and cannot follow that through: "
            f"{problem}. Use a layout that stock vLLM takes, such as --enable-expert-parallel."
        )
    if fault := fault or fix.needed_for:
        needs = f"This model {'needs' if fault.certain else 'may need'} it: {fault.detail}"
        refuse_weights(
            fix_id, f"{fix_id} is NOT applied: {problem}. {needs}. {ways_round(fix_id, fault)}"
        )
    if not repeated:
        logger.warning(
            "moepad: %s is NOT applied: %s. Only a model that needs it is refused.", fix_id, problem
        )


def decide(fix_id: str, question: Callable[..., T], *args: Any) -> T | None:
    """The answer to a question that reads vLLM's objects, or None and `unrecognised`.

    A vLLM may keep the functions that a fix wraps and rename the fields that it reads. That must
    not stop a model that does not need the fix. The question must leave nothing half-changed.
    """
    try:
        return question(*args)
    except RefusedError:
        raise
    except Exception as error:
        problem = f"it cannot read this vLLM's MoE layer ({error!r})"
    unrecognised(fix_id, problem)
    return None
