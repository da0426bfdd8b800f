from moepad.preflight import check


def warnings(folder, flags, vllm):
    report = check(folder, flags, gpu="h200 9999GB", vllm=vllm, env={})
    return " ".join(each.detail for each in report.findings if each.id == "lora-slice")


def test_gemma_4s_k_proj_until_vllm_mends_it(model):
    folder = model("gemma-4 bf16")
    assert "k_proj" in warnings(folder, "--enable-lora", "0.33.0")
    assert not warnings(folder, "--enable-lora", "0.34.0") + warnings(folder, "", "0.33.0")


def test_mlas_kv_b_proj(model):
    folder = model("deepseek-v3", kv_lora_rank=512)
    assert "kv_b_proj" in warnings(folder, "--enable-lora", "0.36.0")
    assert not warnings(folder, "", "0.36.0")
