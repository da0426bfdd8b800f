"""What `check` returns, and its JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from moepad.preflight.findings.advice import Standing, standing
from moepad.preflight.findings.assess import Assessment, Verdict
from moepad.preflight.findings.finding import Finding, why_inactive
from moepad.preflight.findings.price import Price, price_of
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.layout import Layout
from moepad.preflight.releases import KNOWN
from moepad.preflight.rules.coverage import left_out
from moepad.preflight.rules.pads import stock_pads
from moepad.preflight.rules.scope import FIGURES_ONLY
from moepad.preflight.rules.sizes import StockLayer
from moepad.shared.errors import Exit, worst
from moepad.shared.registry import FIX_IDS
from moepad.shared.settings import Settings

SCHEMA = 1
RELOADS = ("reload-padding", "gpt-oss-reload")
"""The fixes whose warnings hold only for a server that reloads its weights."""
DRY_RUN_HINT = " (`VLLM_MOEPAD_DRY_RUN=1 vllm serve` builds the whole model)"
EXIT_CODES = {Verdict.BROKEN: Exit.PROBLEM, Verdict.NOT_MODELLED: Exit.UNDETERMINED}


@dataclass(frozen=True)
class Report:
    source: str
    result: Assessment | None = None
    """The layout asked about, or the best of a ranking. None if the config ends the matter."""
    unreadable: str | None = None
    """What in the config is not modelled."""
    alternatives: tuple[Assessment, ...] = ()
    ranking: tuple[Assessment, ...] = ()
    impossible: Mapping[Layout, str] = field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
    ignored_flags: tuple[str, ...] = ()
    release_assumed: bool = False
    doubts: tuple[str, ...] = ()
    """Those of the assumptions that are about input which was not understood."""

    @property
    def verdict(self) -> Verdict:
        if self.result:
            return self.result.verdict
        return Verdict.NOT_MODELLED if self.unreadable else Verdict.DENSE

    @property
    def exit_code(self) -> Exit:
        return EXIT_CODES.get(self.verdict, Exit.FINE)

    @property
    def strict_exit_code(self) -> Exit:
        """An unmended warning is a problem too. An assumption, or a part that was left out, leaves
        it undetermined."""
        warned = self.result is not None and self.result.open_warnings
        assumed = any(not note.startswith(FIGURES_ONLY) for note in self.assumptions)
        unsure = assumed or bool(self.left_out)
        more = [Exit.PROBLEM] * bool(warned) + [Exit.UNDETERMINED] * unsure
        return worst([self.exit_code, *more])

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.result.findings if self.result else ()

    @property
    def not_modelled(self) -> str | None:
        return self.result.not_modelled if self.result else self.unreadable

    @property
    def price(self) -> Price | None:
        return price_of(self.result) if self.result else None

    @property
    def left_out(self) -> tuple[str, ...]:
        """The parts of the model that the verdict does not cover."""
        return tuple(left_out(self.result.d)) if self.result else ()

    @property
    def weights_gib(self) -> float | None:
        """On the fullest GPU."""
        return self.result.weights_gib if self.result else None

    @cached_property
    def _standings(self) -> list[Standing]:
        return [standing(each) for each in self.ranking]

    def place_of(self, other: Assessment) -> int:
        """In the ranking, from 1. Layouts that tie share a place."""
        return 1 + self._standings.index(standing(other))

    def flags_for(self, other: Assessment) -> str:
        """What to paste in place of the present layout flags."""
        backend = other.d.serve.moe_backend
        same = self.result is not None and backend == self.result.d.serve.moe_backend
        return other.d.layout.flags + ("" if same else f" --moe-backend {backend}")

    @property
    def needs_plugin(self) -> bool:
        """Against a fault that is not certain, and that shows without a reload."""
        warnings = (f for f in self.findings if f.severity == "warning")
        return any(f.handled and f.id not in RELOADS for f in warnings)

    @property
    def summary(self) -> str:
        left = [f.id for f in self.findings if f.severity == "error" and not f.handled]
        warned = [f.id for f in self.findings if f.severity == "warning" and not f.handled]
        heed = f"; heed {', '.join(dict.fromkeys(warned))}" if warned else ""
        needs = dict.fromkeys(f.id for f in self.findings if f.severity == "warning" and f.handled)
        fine = "no known padding error on stock vLLM"
        if self.needs_plugin or any(name in FIX_IDS and name not in RELOADS for name in warned):
            fine = "stock vLLM may give NaN or wrong output here" + (
                f", so it needs the plugin: {', '.join(needs)}" if needs else ""
            )
        elif needs:
            fine += f"; reloading weights needs the plugin ({', '.join(needs)})"
        words = {
            Verdict.DENSE: "no MoE layers: nothing to check",
            Verdict.CLEAN: fine + heed,
            Verdict.MENDED: "stock vLLM has errors here, and the plugin mends them all" + heed,
            Verdict.NOT_MODELLED: f"cannot tell: {self.not_modelled}",
            Verdict.BROKEN: "broken, and the plugin does not mend "
            + ", ".join(dict.fromkeys(left)),
        }[self.verdict]
        if self.left_out and self.verdict in (Verdict.CLEAN, Verdict.MENDED):
            words += f"; not checked: {'; '.join(self.left_out)}" + DRY_RUN_HINT
        if self.doubts:
            words += f"; but {'; '.join(self.doubts)}"
        if self.release_assumed and self.result:
            rules = KNOWN[self.result.d.release]
            words += f"; the rules of {rules} are assumed, so measure it with `moepad prove`"
        return words

    def to_json(self) -> Json:
        d = self.result.d if self.result else None
        return {
            "schema": SCHEMA,
            "source": self.source,
            "summary": self.summary,
            "vllm": d and KNOWN[d.release],
            "gpu": d and d.gpu.name,
            "model": d
            and {
                "type": d.model.model_type,
                "hidden": d.model.hidden,
                "intermediate": d.model.intermediate,
                "experts": d.model.experts,
                "top_k": d.model.top_k or None,
                "moe_layers": d.model.moe_layers,
                "activation": d.model.activation,
                "format": d.format_name,
            },
            **_layout_json(self.result),
            "price": (price := self.price) and price.to_json(),
            "verdict": self.verdict.value,
            "not_modelled": self.not_modelled,
            "left_out": list(self.left_out),
            "alternatives": [self._entry(other) for other in self.alternatives],
            "layouts": [
                self._entry(each) | {"place": self.place_of(each)} for each in self.ranking
            ],
            "impossible_layouts": [
                {"flags": layout.flags, "reason": why} for layout, why in self.impossible.items()
            ],
            "release_assumed": self.release_assumed,
            "assumptions": list(self.assumptions),
            "ignored_flags": list(self.ignored_flags),
        }

    def _entry(self, other: Assessment) -> Json:
        return {"flags": self.flags_for(other), "verdict": other.verdict.value} | _layout_json(
            other
        )


def aiter_pads(layer: StockLayer) -> dict[str, int] | None:
    pads, env = stock_pads(layer), layer.d.serve.env
    if pads is None:
        return None
    fixed = pads.fixed(layer.fullest, Settings.from_env(env).aiter_scope)
    inactive = why_inactive("aiter-intermediate-pad", env)
    return {
        "hidden_pad": pads.hidden,
        "intermediate_pad_stock": pads.intermediate,
        "intermediate_pad_fixed": pads.intermediate if inactive else fixed,
    }


def _layout_json(result: Assessment | None) -> Json:
    layout, layer = (result.d.layout, result.layer) if result else (None, None)
    aligned = result.aligned if result else None
    return {
        "layout": layout and {**layout._asdict(), "gpus": layout.gpus, "moe_tp": layout.shards},
        "backend": layer and layer.backend.name,
        "hidden": layer
        and {
            "logical": layer.hidden.logical,
            "live": layer.hidden.live,
            "allocated": layer.hidden.allocated,
        },
        "intermediate": layer
        and {
            "logical": layer.fullest.logical,
            "live": list(layer.live),
            "allocated": layer.fullest.allocated,
        },
        "aligned": aligned
        and {
            "backend": aligned.backend.name,
            "hidden": aligned.allocated.hidden,
            "live": list(aligned.live),
            "allocated": aligned.allocated.intermediate,
            "widths": list(aligned.own_widths)
            or [aligned.allocated.intermediate] * len(aligned.live),
            "padding_gib": round(max(aligned.padding_gib), 3),
        },
        "aiter": layer and aiter_pads(layer),
        "padding_gib": layer and round(max(layer.padding_gib), 3),
        "weights_gib": result and round(result.weights_gib, 3),
        "findings": [finding._asdict() for finding in (result.findings if result else ())],
    }
