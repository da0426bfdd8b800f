"""pad-dense, for sizes that suit the format and not the kernel. The hunt has Humming's."""

from dataclasses import replace
from importlib.metadata import version

import pytest

from moepad.harness.spec import Experts
from moepad.matrix.cases import BY_ID
from moepad.shared.settings import DISABLE

PROGRAM = "rank_dense_kernels:converted_width"
CASE = replace(BY_ID["align-512-tp3"], experts=Experts("ct-fp8-channel", 64, 64), tp=2)


@pytest.mark.skipif(version("vllm") >= "0.33", reason="it pads these scales itself")
def test_rows_whose_scales_vllm_cannot_pad_for_cutlass(in_turn):
    stock = in_turn(PROGRAM, CASE, 264, env={DISABLE: "pad-dense"}, may_fail=True)
    assert "Overwriting existing tensor attribute" in stock
    assert in_turn(PROGRAM, CASE, 264) == 256


@pytest.mark.parametrize(("size", "mended"), [(272, False), (264, True)])
def test_rows_that_vllm_takes_or_pads_itself_stay(in_turn, size, mended):
    assert in_turn(PROGRAM, CASE, size, mended) == size // 2
