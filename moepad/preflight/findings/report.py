"""What `check` returns, and its JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from moepad.preflight.findings.advice import Standing, standing
from moepad.preflight.findings.assess import Assessment, Verdict
from moepad.preflight.findings.finding import Finding, why_inactive
from moepad.preflight.findings.fit import DOES_NOT_FIT
from moepad.preflight.findings.price import Price, price_of
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.layout import Layout
from moepad.preflight.releases import KNOWN
from moepad.preflight.rules.coverage import left_out
from moepad.preflight.rules.pads import stock_pads
from moepad.preflight.rules.sizes import StockLayer
from moepad.shared.errors import Exit
from moepad.shared.settings import DRY_RUN, Settings

SCHEMA = 1
HOW_TO_TELL = (
    "To find out, start the server's own command with VLLM_MOEPAD_DRY_RUN=1, or measure it with "
    "moepad prove"
)
_NO_ERROR = "no known padding error on stock vLLM"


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
    """Those of the assumptions that the verdict rests on."""
    dense_findings: tuple[Finding, ...] = ()
    """Of a model without MoE layers, which has no `result`."""

    @property
    def verdict(self) -> Verdict:
        if any(finding.is_fatal for finding in self.findings):
            return Verdict.BROKEN
        if self._reasons_to_doubt:
            return Verdict.NOT_MODELLED
        if any(finding.severity == "error" for finding in self.findings):
            return Verdict.MENDED  # of what was checked, even if a part was left out
        if self.left_out:
            return Verdict.NOT_MODELLED
        return Verdict.CLEAN if self.result else Verdict.DENSE

    @property
    def exit_code(self) -> Exit:
        if self.verdict is Verdict.BROKEN:
            return Exit.PROBLEM
        return Exit.UNDETERMINED if self.not_modelled else Exit.FINE

    @property
    def strict_exit_code(self) -> Exit:
        """A warning that the plugin leaves is a problem too."""
        warned = self.result is not None and self.result.open_warnings
        return Exit.PROBLEM if warned else self.exit_code

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.result.findings if self.result else self.dense_findings

    @property
    def _reasons_to_doubt(self) -> list[str]:
        """Why even what was checked may have been judged wrongly."""
        no_rules = self.result.not_modelled if self.result else self.unreadable
        may_not_fit = (f for f in self.findings if (f.id, f.severity) == (DOES_NOT_FIT, "warning"))
        return list(filter(None, [no_rules, *self.doubts, *(f.detail for f in may_not_fit)]))

    @property
    def not_modelled(self) -> str | None:
        """Why the rules cannot establish that it runs right. None if they can."""
        reasons = self._reasons_to_doubt
        if self.left_out and not (self.result and self.result.not_modelled):
            reasons.append(f"not checked: {'; '.join(self.left_out)}")
        return "; ".join(reasons) or None

    @property
    def price(self) -> Price | None:
        return price_of(self.result) if self.result else None

    @property
    def left_out(self) -> tuple[str, ...]:
        """The parts of the model that the verdict does not cover."""
        return tuple(left_out(self.result.d)) if self.result else ()

    @property
    def weights_gib(self) -> float | None:
        """The weights on the fullest GPU."""
        return self.result.weights_gib if self.result else None

    @cached_property
    def _standings(self) -> list[Standing]:
        return [standing(each) for each in self.ranking]

    def place_of(self, other: Assessment) -> int:
        """Its place in the ranking, from 1. Layouts that tie share a place."""
        return 1 + self._standings.index(standing(other))

    def verdict_of(self, other: Assessment) -> Verdict:
        """The verdict on another layout, under the same assumptions."""
        return replace(self, result=other).verdict

    def flags_for(self, other: Assessment) -> str:
        """What to paste in place of the present layout flags."""
        backend = other.d.serve.moe_backend
        same = self.result is not None and backend == self.result.d.serve.moe_backend
        return other.d.layout.flags + ("" if same else f" --moe-backend {backend}")

    @property
    def needs_plugin(self) -> bool:
        """Against a fault that is not certain, and that shows without a reload."""
        return any(finding.handled and finding.needs_a_fix for finding in self.findings)

    def _ids(self, severity: str, handled: bool) -> str:
        own = (f.id for f in self.findings if (f.severity, f.handled) == (severity, handled))
        return ", ".join(dict.fromkeys(own))

    @property
    def summary(self) -> str:
        verdict, needed = self.verdict, self._ids("warning", handled=True)
        if verdict is Verdict.DENSE:
            return "no MoE layers, and TP divides the heads, the MLP and the vocabulary"
        if self.exit_code is Exit.UNDETERMINED:
            sentences = [f"cannot tell: {self.not_modelled}"]
            mended = (finding for finding in self.findings if finding.handled)
            needs = (each.id for each in mended if each.severity == "error" or each.needs_a_fix)
            if ids := ", ".join(dict.fromkeys(needs)):
                sentences.append(f"What was checked needs the plugin: {ids}")
            if DRY_RUN not in sentences[0]:
                sentences.append(HOW_TO_TELL)
            return ". ".join(sentences)
        if verdict is Verdict.BROKEN:
            left = dict.fromkeys(finding.id for finding in self.findings if finding.is_fatal)
            return "; but ".join(
                [f"broken, and the plugin does not mend {', '.join(left)}", *self.doubts]
            )
        if verdict is Verdict.MENDED:
            words = "stock vLLM has errors here, and the plugin mends them all"
        elif self.needs_plugin:
            words = (
                f"stock vLLM may give NaN or wrong output here, so it needs the plugin: {needed}"
            )
        elif needed:
            words = f"{_NO_ERROR}; reloading weights needs the plugin ({needed})"
        else:
            words = _NO_ERROR
        warned = self._ids("warning", handled=False)
        return f"{words}; heed {warned}" if warned else words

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
            "findings": [finding._asdict() for finding in self.findings],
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
        return {
            "flags": self.flags_for(other),
            "verdict": self.verdict_of(other).value,
        } | _layout_json(other)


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
