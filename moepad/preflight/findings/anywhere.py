"""What can be said of a deployment on a GPU that is not modelled."""

from dataclasses import replace

from moepad.preflight.findings.assess import Assessment, assess
from moepad.preflight.findings.fit import DOES_NOT_FIT
from moepad.preflight.inputs.gpus import CHIPS, Gpu
from moepad.preflight.rules.deployment import Deployment

_NOT_ABOUT_THE_LAYOUT = ("no-backend", "no-weight-layout")


def on_every_gpu(d: Deployment, name: str) -> Assessment:
    """The errors that it has on each modelled chip that can run its format at all."""
    results = [assess(replace(d, gpu=Gpu(names[0], chip))) for chip, names in CHIPS.items()]
    errors = [
        {
            f.id: f
            for f in result.findings
            if f.severity == "error" and f.id not in _NOT_ABOUT_THE_LAYOUT
        }
        for result in results
        if result.layer or result.aligned or any(f.id == "align-shards" for f in result.findings)
    ]
    common = []
    for finding_id in errors[0] if errors else ():
        if all(finding_id in found for found in errors):
            # It counts as mended if it is on any chip, and then the verdict is "cannot tell".
            common.append(max((found[finding_id] for found in errors), key=lambda f: f.handled))
    common += [f for f in results[0].findings if f.id == DOES_NOT_FIT and f.severity == "warning"]
    why = f"the GPU '{name}' is not modelled, so only what holds on every modelled GPU is reported"
    if all(result.not_modelled for result in results):
        why = str(results[0].not_modelled)
    return Assessment(replace(d, gpu=d.gpu._replace(name=name)), None, tuple(common), why)
