"""The findings of a model without MoE layers."""

from collections.abc import Iterator

from moepad.preflight.findings.around import around_findings
from moepad.preflight.findings.finding import Finding
from moepad.preflight.findings.fit import fit_findings
from moepad.preflight.rules.around import misfits
from moepad.preflight.rules.deployment import Deployment
from moepad.preflight.rules.memory import weights_gib
from moepad.shared.architectures import UNTIL_PROVED


def dense_findings(d: Deployment) -> Iterator[Finding]:
    """Only a listed architecture is padded, and only its weights are estimated."""
    around = d.model.around
    findings = around_findings(d, list(misfits(d)))
    if not around.padded:
        words = f"the plugin does not mend it: it does not pad {around.architecture}{UNTIL_PROVED}"
        yield from (each._replace(handled=False, plugin=words) for each in findings)
        return
    yield from findings
    if d.memory:
        yield from fit_findings(d, d.memory, weights_gib(d, None))
