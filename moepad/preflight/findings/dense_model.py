"""What stops a model without MoE layers under tensor parallelism."""

from collections.abc import Iterator

from moepad.preflight.findings.finding import Finding, record_of
from moepad.preflight.inputs.fields import number
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.model import text_config
from moepad.shared import plan
from moepad.shared.padding import round_up

_NOT_PADDED = "the plugin does not mend it: it pads only MoE models"


def _misfits(text: Json, ranks: int) -> Iterator[tuple[str, str]]:
    def size(*keys: str) -> int:
        """0 where the config does not say, or has a size for each layer."""
        single = {key: text[key] for key in keys if not isinstance(text.get(key), list | None)}
        return number(single, *keys, default=0, least=0)

    heads, kv_heads = size("num_attention_heads", "n_head"), size("num_key_value_heads")
    if heads % ranks:
        yield plan.PAD_HEADS, f"{heads} attention heads do not divide among {ranks} TP ranks"
    elif kv_heads % ranks and ranks % kv_heads:
        yield plan.PAD_HEADS, f"{kv_heads} key-value heads do not fit {ranks} TP ranks"
    if (columns := size("intermediate_size")) % ranks:
        yield plan.PAD_DENSE, f"the MLP's {columns} columns do not divide among {ranks} TP ranks"
    if (rows := round_up(size("vocab_size"), plan.VOCAB_TILE)) % ranks:
        yield plan.PAD_VOCAB, f"the vocabulary's {rows} rows do not divide among {ranks} TP ranks"


def dense_findings(config: Json, ranks: int) -> Iterator[Finding]:
    for fix_id, reason in _misfits(text_config(config), ranks):
        upstream = record_of(fix_id)[1]
        yield Finding(
            fix_id, "error", reason, "vLLM refuses to start", upstream, False, _NOT_PADDED
        )
