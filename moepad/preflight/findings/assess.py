"""The verdict on one layout."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from moepad.preflight.errors import NoBackendError, NotModelledError, SizeRefusedError
from moepad.preflight.findings.aligned import ABOUT_THE_SIZE, with_alignment, with_speed_notes
from moepad.preflight.findings.around import around_findings
from moepad.preflight.findings.finding import SEVERITIES, Finding, find, no_backend, size_refused
from moepad.preflight.findings.fit import fit_findings
from moepad.preflight.findings.model_faults import model_findings
from moepad.preflight.findings.shares import share_findings
from moepad.preflight.findings.w4a8 import w4a8_findings
from moepad.preflight.names import Backend
from moepad.preflight.rules.around import misfits
from moepad.preflight.rules.coverage import why_padding_may_not_suffice
from moepad.preflight.rules.deployment import Deployment
from moepad.preflight.rules.memory import weights_gib
from moepad.preflight.rules.scope import why_incomplete, why_not_modelled
from moepad.preflight.rules.sizes import StockLayer, build_layer
from moepad.shared.architectures import UNTIL_PROVED, hidden_size_misfit
from moepad.shared.plan import PAD_DENSE, PAD_VOCAB

_MENDED_BY_PADDING = {*ABOUT_THE_SIZE, PAD_DENSE, PAD_VOCAB, "shared-expert-split"}


class Verdict(Enum):
    """Best first."""

    DENSE = "no-moe-layers"
    CLEAN = "clean"
    MENDED = "mended"
    NOT_MODELLED = "not-modelled"
    BROKEN = "broken"


class Assessment(NamedTuple):
    d: Deployment
    layer: StockLayer | None
    """None if vLLM would build none, or if it is not modelled."""
    findings: tuple[Finding, ...] = ()
    not_modelled: str | None = None
    aligned: StockLayer | None = None
    """The layer that `align-shards` has vLLM build in its place."""

    @property
    def verdict(self) -> Verdict:
        errors = [finding for finding in self.findings if finding.severity == "error"]
        if any(finding.is_fatal for finding in self.findings):
            return Verdict.BROKEN
        if self.not_modelled:
            return Verdict.NOT_MODELLED
        return Verdict.MENDED if errors else Verdict.CLEAN

    @property
    def open_warnings(self) -> int:
        return sum(f.severity == "warning" and not f.handled for f in self.findings)

    @property
    def padding_gib(self) -> float:
        """The padding on the GPU that has most of it."""
        layer = self.aligned or self.layer
        return max(layer.padding_gib) if layer else 0.0

    @property
    def weights_gib(self) -> float:
        """The weights on the fullest GPU, with the plugin."""
        return weights_gib(self.d, self.aligned or self.layer)


def _other_layers(d: Deployment) -> Iterator[tuple[str, Deployment]]:
    """Each kind of MoE layer but the commonest, with the words for it."""
    model = d.model
    for quant in model.quants[1:]:
        yield f"the {quant.format} layers", replace(d, quant=quant)
    for activation in model.other_activations:
        yield (
            f"the {activation} layers",
            replace(d, model=model._replace(activation=activation)),
        )
    for size in model.other_sizes:
        yield f"the experts of {size}", replace(d, model=model._replace(intermediate=size))
    serve = d.serve._replace(moe_backend=d.serve.draft_backend or d.serve.moe_backend)
    for quant in model.draft_quants or () if d.serve.draft.endswith("mtp") else ():
        if (quant, serve) != (d.quant, d.serve):
            draft = replace(d, quant=quant, serve=serve, model=model._replace(moe_layers=1))
            yield f"the MTP draft's {quant.format} experts", draft


def assess(d: Deployment) -> Assessment:
    """Sizes are those of the commonest kind of layer; findings cover every kind."""
    main, predicted = _assess_format(d), list(misfits(d))
    findings = [*around_findings(d, predicted), *main.findings, *model_findings(d)]
    not_modelled = main.not_modelled
    if not all(each.silent for each in predicted):
        not_modelled = not_modelled or why_padding_may_not_suffice(d)
    if d.memory and not not_modelled:  # or the flags may change what the weights take
        findings += fit_findings(d, d.memory, main.weights_gib)
    if d.serve.draft.endswith("mtp") and d.model.draft_quants is None:
        not_modelled = not_modelled or "the format of the MTP draft's experts is not modelled"
    for words, layers in _other_layers(d):
        other = _assess_format(layers)
        not_modelled = not_modelled or other.not_modelled
        findings += [
            finding._replace(detail=f"in {words}, {finding.detail}")
            for finding in other.findings
            if finding.severity != "note" and finding not in main.findings
        ]
    around = d.model.around
    if reason := hidden_size_misfit(around.architecture, around.hidden, d.layout.tp):
        findings = [_without_padding(finding, reason + UNTIL_PROVED) for finding in findings]
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    return Assessment(d, main.layer, tuple(findings), not_modelled, main.aligned)


def _without_padding(finding: Finding, reason: str) -> Finding:
    """The finding in a model that the plugin may not pad, for that reason."""
    if finding.handled and finding.severity == "error" and finding.id in _MENDED_BY_PADDING:
        return finding._replace(handled=False, plugin=f"the plugin does not mend it: {reason}")
    return finding


def _assess_format(d: Deployment) -> Assessment:
    result = _assess_sizes(d)
    layer = result.aligned or result.layer
    return result._replace(findings=(*result.findings, *(share_findings(layer) if layer else ())))


def _assess_sizes(d: Deployment) -> Assessment:
    if reason := why_not_modelled(d):
        return Assessment(d, None, not_modelled=reason)
    try:
        if d.quant.fp8_inputs:
            return Assessment(d, None, tuple(w4a8_findings(d)))
        layer = build_layer(d)
    except NotModelledError as error:
        return Assessment(d, None, not_modelled=str(error))
    except NoBackendError as error:
        if incomplete := why_incomplete(d):
            return Assessment(d, None, not_modelled=incomplete)
        refusal = size_refused if isinstance(error, SizeRefusedError) else no_backend
        findings, aligned = with_alignment(d, None, [refusal(str(error))])
        findings = with_speed_notes(d, None, aligned, findings)
        return Assessment(d, None, tuple(findings), aligned=aligned)
    if d.half and layer.backend.name is Backend.FLASHINFER_TRTLLM:
        return Assessment(d, None, not_modelled="vLLM picks TRTLLM, whose kernels are for BF16")
    findings, aligned = with_alignment(d, layer, find(layer))
    findings = with_speed_notes(d, layer, aligned, findings)
    return Assessment(d, layer, tuple(findings), why_incomplete(d), aligned)
