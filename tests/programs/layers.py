"""What the programs that run inside ranks share."""

from moepad.matrix.worker.layer import CaseLayer


def loaded_layer(job, config, device):
    layer = CaseLayer(job.case.experts, config, device)
    layer.load()
    layer.process()
    return layer
