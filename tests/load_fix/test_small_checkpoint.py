"""The small seeded checkpoint on which `moepad prove` runs a whole model."""

from pathlib import Path

import pytest

from moepad.harness.process.groups import Group
from moepad.preflight.inputs.command import read_command
from moepad.prove.whole import shrink
from moepad.prove.whole.headers import Header, read_headers
from moepad.prove.whole.request import make_whole_request
from moepad.shared.errors import BadInputError

MODELS = Path(__file__).parents[1] / "preflight/models"
MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'"""


def in_a_rank(engines, function, *args):
    [result] = engines.host.run(Group(f"rank_small_checkpoint:{function}", args))
    return result.error or result.value


def shrunk(engines, name, flags, headers):
    request = make_whole_request(read_command(MODELS / f"{name}.json", flags, {}))
    if not engines.real:
        request.settings["worker_cls"] = "cpu_kernels.Worker"
    return in_a_rank(engines, "shrunk", request, headers)


def deepseek_headers():
    """Of DeepSeek-V3, one tensor of each sort. Layer 61 is the MTP layer."""
    shapes = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (129280, 7168))
    for layer in range(62):
        own = {"self_attn.o_proj.weight": (7168, 16384)}
        if layer < 3:
            own["mlp.down_proj.weight"] = (7168, 18432)
        else:
            own |= {"mlp.gate.weight": (256, 7168), "mlp.gate.e_score_correction_bias": (256,)}
            own |= {f"mlp.experts.{n}.down_proj.weight": (7168, 2048) for n in range(256)}
        if layer == 61:
            own["shared_head.head.weight"] = (129280, 7168)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    return {name: Header(shape, "BF16") for name, shape in shapes.items()}


def test_it_keeps_the_heads_each_kind_of_layer_and_every_rest_over_the_ranks(engines):
    config, headers = shrunk(engines, "deepseek-v3", f"-tp 3 -ep {MTP}", deepseek_headers())
    experts, vocab = config["n_routed_experts"], config["vocab_size"]
    assert (config["hidden_size"], config["num_attention_heads"]) == (7168, 128)
    assert (config["num_hidden_layers"], experts, vocab % 192) == (4, 16, 129280 % 192)
    assert headers["model.layers.3.mlp.gate.weight"].shape == (experts, 7168)
    assert headers["model.layers.3.mlp.gate.e_score_correction_bias"].shape == (experts,)
    assert headers["model.layers.4.shared_head.head.weight"].shape == (vocab, 7168) < (4096,)
    assert sum(".experts." in name for name in headers) == 2 * experts


def test_a_kind_that_comes_late_is_kept_and_the_config_follows_it():
    names = {f"model.layers.{n}.self_attn.o_proj.weight": Header((8, 8), "BF16") for n in range(40)}
    config = {
        "num_hidden_layers": 40,
        "layer_types": ["sliding", "full"] * 20 + ["of MTP"],
        "swiglu_limits": [0] * 38 + [7, 0],
        "moe_layers_enum": ",".join(map(str, range(1, 40))),
        "quantization_config": {"ignore": ["lm_head", "model.layers.9.a", "model.layers.38.b"]},
    }
    full = shrink.Description(config, names)
    small = shrink.with_layers(full, shrink.choose_layers(full, config, 1))
    assert small.config == {
        "num_hidden_layers": 3,
        "layer_types": ["sliding", "full", "sliding", "of MTP"],
        "swiglu_limits": [0, 0, 7],
        "moe_layers_enum": "1,2",
        "quantization_config": {"ignore": ["lm_head", "model.layers.2.b"]},
    }
    assert [name.split(".")[2] for name in small.headers] == ["0", "1", "2"]


def test_a_config_alone_gives_the_tensors_of_its_format(engines):
    _, headers = shrunk(engines, "gpt-oss-120b", "-tp 3", {})
    own = {name.removeprefix("model.layers.1."): header for name, header in headers.items()}
    assert own["self_attn.k_proj.weight"] == ((512, 2880), "BF16")
    assert own["mlp.experts.gate_up_proj_blocks"] == ((8, 5760, 90, 16), "U8")
    assert own["mlp.experts.down_proj_scales"] == ((8, 2880, 90), "U8")


def test_a_config_alone_does_not_name_an_mtp_layer(engines):
    assert "Give the folder with its" in shrunk(engines, "deepseek-v3", f"-tp 3 {MTP}", {})


@pytest.mark.parametrize(
    "parts",
    [
        "weight BF16 256 1024",
        "weight F8_E4M3 256 1024, weight_scale_inv F32 2 8",
        "weight F8_E4M3 256 1024, weight_scale U8 256 32",
        "weight I8 256 1024, weight_scale F32 256 1",
        "weight U8 256 512, weight_scale U8 256 32",
        "weight U8 256 512, weight_scale F8_E4M3 256 64, weight_scale_2 F32",
        "qweight I32 128 256, qzeros I32 8 32, scales F16 8 256",
        "qweight I32 1024 32, qzeros I32 8 32, scales F16 8 256",
    ],
)
def test_a_seeded_projection_keeps_the_size_of_its_input(engines, parts):
    words = [part.split() for part in parts.split(", ")]
    headers = {f"proj.{n}": Header(tuple(map(int, shape)), dtype) for n, dtype, *shape in words}
    size, repeats = in_a_rank(engines, "spread", headers)
    assert repeats and 0.5 < size * 1024**0.5 < 2


def test_a_cut_off_safetensors_file_is_bad_input(tmp_path):
    (tmp_path / "config.json").write_text((MODELS / "qwen3-235b.json").read_text())
    (tmp_path / "model.safetensors").write_bytes(b"\x10\0\0\0\0\0\0\0{")
    with pytest.raises(BadInputError, match=r"cannot read .*model\.safetensors"):
        read_headers(make_whole_request(read_command(tmp_path, "-tp 3", {})).model)
