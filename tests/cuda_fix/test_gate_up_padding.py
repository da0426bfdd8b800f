import pytest

from moepad.harness.process.host import STOCK
from moepad.shared.settings import DISABLE


@pytest.mark.parametrize("name", ["nvfp4-176-to-192", "fp8-232-to-240"])
def test_gate_up_padding_restores_upstreams_bytes(in_ranks, stock_fails, name):
    """On a vLLM with upstream's fix, the fault is put back. `make sweep` runs the old releases."""
    if stock_fails(name):
        pytest.skip("this vLLM has no fix of its own to compare with")
    upstream = in_ranks("moepad.matrix.worker.observe:observe", name, env=STOCK)[
        0
    ].value.weights_digest
    program = "rank_loading:padded_at_the_end"
    assert in_ranks(program, name)[0].value == (upstream, True)
    assert in_ranks(program, name, env={DISABLE: "gate-up-padding"})[0].value[0] != upstream
