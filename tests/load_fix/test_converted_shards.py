"""Shards that a running engine saved, loaded by another engine."""

import shutil

import pytest

from moepad.shared.settings import DISABLE

pytestmark = pytest.mark.gpu
CUTLASS = "flashinfer_cutlass"
OFF = {DISABLE: "converted-shards"}


@pytest.fixture(scope="module")
def model(engines):
    """In BF16: vLLM's FP8 engines save no KV scales, and their shards then do not load at all."""
    if engines.real:
        pytest.importorskip("flashinfer")
    return engines.checkpoint("qwen3")


@pytest.fixture(scope="module")
def saved_on(engines, model, tmp_path_factory):
    folders = {}

    def save(backend):
        if backend not in folders:
            folders[backend] = folder = tmp_path_factory.mktemp(backend)
            assert engines.serve(model, 1, then=folder, moe_backend=backend).is_right
            shutil.copy(model / "model/config.json", folder)
        return folders[backend]

    return save


@pytest.fixture
def load(engines, model):
    def serve(shards, backend, env=None):
        settings = {"load_format": "sharded_state", "moe_backend": backend}
        return engines.serve(model, 1, shards, env=env, **settings)

    return serve


@pytest.mark.parametrize("env", [{}, OFF], ids=["on", "off"])
def test_shards_from_flashinfer_load_right_only_with_the_fix(saved_on, load, env):
    served = load(saved_on(CUTLASS), CUTLASS, env)
    assert served.is_right == ("converted-shards" in served.effects) == (not env)


def test_shards_from_triton_are_converted_as_a_checkpoint_is(saved_on, load):
    served = load(saved_on("triton"), CUTLASS)
    assert served.is_right and not served.effects


def test_shards_from_flashinfer_are_refused_on_triton(saved_on, load):
    with pytest.raises(RuntimeError, match="in the order that FLASHINFER_CUTLASS takes"):
        load(saved_on(CUTLASS), "triton")


def test_shards_without_a_record_are_refused_only_where_the_conversion_changes_them(
    saved_on, load, tmp_path
):
    bare = tmp_path / "bare"
    shutil.copytree(saved_on("triton"), bare, ignore=shutil.ignore_patterns("moepad-*"))
    assert load(bare, "triton").is_right
    with pytest.raises(RuntimeError, match="do not say whether their experts are converted"):
        load(bare, CUTLASS)
