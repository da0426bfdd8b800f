"""A trained model from the Hub: asked once loaded, after a sparse update and after a reload."""

from pathlib import Path
from statistics import mean

from moepad.harness.results import Outcome
from moepad.matrix import live
from moepad.matrix.serving.completions import Completion, complete
from moepad.matrix.serving.launch import Server

UPDATES = "moepad.matrix.serving.trained_updates"
FLAGS = (
    *("--worker-extension-cls", f"{UPDATES}.Updates"),
    *("--max-model-len", "256", "--no-enable-prefix-caching"),
)
PROMPT = (
    "A mixture of experts sends each token to a few small networks, and adds up what they return. "
    "Rivers carry rain from the mountains down to the sea, where the sun lifts it again as cloud. "
    "The capital of Italy is Rome, and the capital of France is"
)
TOLERANCE = 0.1
"""On the mean logprob. bfloat16 costs about 0.05, and 16 lost columns of 512 about 0.2."""
SPARSE = "sparse update"
Stages = dict[str, list[Completion]]


def download(model: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


def ask(server: Server, dp: int) -> Stages:
    """Every DP rank's completion at each stage. A vLLM without sparse updates has no such stage."""

    def post(path: str, **body: str) -> dict[str, list[int]]:
        return dict(live.post(f"{server.url}/{path}", body, server.time_left))

    prompt, stages = post("tokenize", prompt=PROMPT)["tokens"], {}
    for stage, method in (("load", ""), (SPARSE, "patch_columns"), ("reload", "reload_weights")):
        if not method or False not in post("collective_rpc", method=method)["results"]:
            stages[stage] = [complete(server, prompt, rank) for rank in range(dp)]
    return stages


def score(stages: Stages, reference: dict[bool, list[list[float]]], found: Outcome) -> None:
    """`reference` has the logprobs of all the texts in order, by whether the update is applied."""

    def distance(stage: str, updated: bool) -> float:
        start = list(stages).index(stage) * len(stages[stage])
        pairs = zip(stages[stage], reference[updated][start:], strict=False)
        return max(
            mean(abs(a - b) for a, b in zip(text.logprobs, row, strict=True)) for text, row in pairs
        )

    errors = {stage: distance(stage, stage == SPARSE) for stage in stages}
    found.max_error = max(errors.values())
    each = ", ".join(f"{error:.3f} after the {stage}" for stage, error in errors.items())
    if SPARSE in stages:
        each += f"; had the update been lost, {(lost := distance(SPARSE, False)):.3f}"
    right = found.max_error <= TOLERANCE and (SPARSE not in stages or lost > TOLERANCE)
    found.kind = "ok" if right else "wrong"
    found.detail = f"logprobs {'within' if right else 'off by'} {found.max_error:.2f}"
    found.answer = (
        f'"...{PROMPT.rpartition(", ")[2]}" goes on {stages["load"][0].text!r}. The mean distance '
        f"of the logprobs from Transformers in float32, on the worst DP rank: {each}"
    )
