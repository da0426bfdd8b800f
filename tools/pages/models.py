"""The README's tables of models and features, from the records by which the plugin refuses."""

from collections.abc import Iterator, Mapping

from moepad.shared.architectures import PADDED
from moepad.shared.features import DRAFT_METHODS, NIXL, OWN_PAGES, obstacle
from moepad.shared.plan import PAD_DENSE, PAD_HEADS

START, END = "<!-- `make docs` writes these two tables -->\n", "<!-- end of the tables -->\n"
_ON_THE_CPU, _ON_HOPPER = "Whole engines on the CPU", "Whole engines on Hopper"


def _connector(name: str) -> dict[str, object]:
    return {"kv-transfer-config": {"kv_connector": name}}


# Each feature in words, the flags that turn it on, and where it has run beside padded heads.
_FEATURES: tuple[tuple[str, Mapping[str, object], str], ...] = (
    (
        "Drafts: " + ", ".join(f"`{method}`" for method in DRAFT_METHODS),
        {"speculative-config": DRAFT_METHODS[0]},
        _ON_HOPPER,
    ),
    ("Other drafts that are models", {"speculative-config": "medusa"}, ""),
    ("LoRA", {"enable-lora": True}, _ON_HOPPER),
    ("`--fully-sharded-loras`", {"enable-lora": True, "fully-sharded-loras": True}, ""),
    ("Pipeline parallelism, prefix caching", {}, _ON_HOPPER),
    ("Structured output", {}, _ON_THE_CPU),
    ("Sleep", {"enable-sleep-mode": True}, _ON_HOPPER),
    ("KV offloading to the CPU", _connector(OWN_PAGES[0]), _ON_HOPPER),
    ("KV transfer by NIXL", _connector(NIXL[0]), "Only its check of the other engine"),
    ("Other KV connectors", _connector("MooncakeConnector"), "Not run"),
    ("Decode context parallelism", {"decode-context-parallel-size": 2}, ""),
)


def _models() -> Iterator[str]:
    yield "| Padded at any TP size | With the draft in their checkpoint too | Others |"
    yield "|---|---|---|"
    for words, dense in (("MoE models", False), ("Dense models", True)):
        own = [each for each in PADDED.values() if each.dense is dense]
        cells = (
            ", ".join(
                dict.fromkeys(each.name for each in own if bool(each.mtp or each.dspark) is has_mtp)
            )
            for has_mtp in (True, False)
        )
        yield f"| {words} | {' | '.join(cells)} |"


def _features() -> Iterator[str]:
    yield "| Feature | With padded MLPs | Padded heads | Padded MLA heads | Shown by |"
    yield "|---|---|---|---|---|"
    for words, flags, shown in _FEATURES:
        fixes = ((PAD_DENSE, True), (PAD_HEADS, True), (PAD_HEADS, False))
        cells = ("Refused" if obstacle(fix, flags, cached) else "Yes" for fix, cached in fixes)
        yield f"| {words} | {' | '.join(cells)} | {shown} |"


def in_readme(text: str) -> str:
    before, _, rest = text.partition(START)
    tables = "\n".join(("", *_models(), "", *_features(), "", ""))
    return before + START + tables + END + rest.partition(END)[2]
