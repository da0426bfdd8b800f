"""Which flag a word means to vLLM. One that may be a misspelt layout flag is an error."""

import re

from moepad.preflight.inputs.vllm_flags import ALL_FLAGS, ALL_SWITCHES, OTHER_SHORT, SHORT_SWITCHES
from moepad.preflight.text import flag_name, plain
from moepad.shared.errors import BadInputError

SHORT = {
    "-tp": "tensor-parallel-size",
    "-dp": "data-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-pcp": "prefill-context-parallel-size",
    "-ep": "enable-expert-parallel",
    "-q": "quantization",
    "-n": "nnodes",
}
SWITCHES = ("enable-expert-parallel", "enable-eplb", "enable-lora")
VALUED = (
    *(name for name in SHORT.values() if name not in SWITCHES),
    *("model", "revision", "config", "hf-config-path", "hf-overrides", "dtype"),
    *("moe-backend", "kernel-config", "quantization-config", "all2all-backend", "eplb-config"),
    *("expert-placement-strategy", "speculative-config", "spec-method"),
)
KNOWN = (*SWITCHES, *VALUED)
_ALIASES = {**SHORT, "-sc": "speculative-config"}
# Of the flags that no known vLLM has: those that seem to take no value, so that a model may follow.
_NEW_SWITCH = re.compile(r"(no|enable|disable|skip|trust|enforce)-.*")
_SGLANG = re.compile(r"(tp|dp|pp|ep)(-size)?")
_MEANT_FOR_CHECK = {
    r"vllm-?\w+|version|release": "--vllm",
    r"gpu-?(type|name|model)|device-(type|name)": "--gpu",
    r"(num|n)-?gpus?|gpu-count": "--gpus",
    r"(tensor|tp)[a-z0-9-]*": "--tensor-parallel-size",
    r"(moe-|use-)?expert-?parallel.*": "--enable-expert-parallel",
}


def is_vllms(name: str) -> bool:
    return name in ALL_FLAGS or name.removeprefix("no-") in ALL_FLAGS or name.startswith("-")


def takes_no_value(name: str) -> bool:
    if is_vllms(name):
        return name in SHORT_SWITCHES or name in ALL_SWITCHES or name[3:] in ALL_SWITCHES
    return _NEW_SWITCH.fullmatch(name) is not None


def _only(word: str, meanings: list[str]) -> str:
    if len(meanings) > 1:
        raise BadInputError(f"{plain(word)} could be any of {', '.join(sorted(meanings)[:6])}")
    return meanings[0]


def _short(head: str) -> str:
    if re.fullmatch(r"-(tp|dp|pp|pcp)\d+", head):
        raise BadInputError(f"{plain(head)} needs a space or = before its number")
    every = {*_ALIASES, *OTHER_SHORT}
    if head not in every and not head.startswith("-O"):
        longer = [name for name in every if name.startswith(head)]
        if not longer:
            near = (head.lower(), "-" + head.lower().replace("_", "-"))
            meant = [name for name in near if name in every or name[2:] in ALL_FLAGS]
            hint = f": did you mean {meant[0]}?" if meant else ""
            raise BadInputError(f"vLLM has no {plain(head) if meant else flag_name(head)}{hint}")
        head = _only(head, longer)
    return _ALIASES.get(head, head)


def _long(name: str) -> str:
    if _SGLANG.fullmatch(name.lower()):
        raise BadInputError(f"vLLM has no --{name}: use -tp, -dp, -pp or --enable-expert-parallel")
    if is_vllms(name) and not name.startswith("-"):
        return name
    # vLLM takes an abbreviation. One that it finds ambiguous starts no server, whatever we read.
    ours = [known for known in (*KNOWN, *(f"no-{s}" for s in SWITCHES)) if known.startswith(name)]
    longer = ours or [known for known in ALL_FLAGS if known.startswith(name)][:1]
    if longer:
        return _only(f"--{name}", [f"--{each}" for each in longer])[2:]
    from difflib import get_close_matches

    words = name.lower().lstrip("-")
    meant = [f"--{each}" for each in get_close_matches(words, KNOWN, n=1, cutoff=0.9)]
    meant += [flag for like, flag in _MEANT_FOR_CHECK.items() if re.fullmatch(like, words)]
    if meant:
        raise BadInputError(f"vLLM has no --{plain(name)}: did you mean {meant[0]}?")
    return words or name


def canonical(spelling: str) -> str:
    """The long name without its dashes, or else a short flag that has no bearing on padding."""
    if len(spelling.split()) > 1:
        raise BadInputError(
            f"{flag_name(spelling)} and what follows are one word: take the quotes off"
        )
    head, dot, keys = spelling.partition(".")
    name = _long(head[2:].replace("_", "-")) if head.startswith("--") else _short(head)
    return name + dot + keys
