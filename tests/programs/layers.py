"""What the programs that run inside ranks share."""

from moepad.matrix.worker.layer import Layer


def loaded_layer(job, config, device):
    layer = Layer(job.case.experts, config, device)
    layer.load()
    layer.process()
    return layer
