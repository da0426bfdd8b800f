"""Measures how unevenly a trained model routes, as the `SKEW` of the benchmark's routing."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moepad.matrix.cases import BY_ID
from tools.bench.routing import logits

REQUESTS = (
    "Explain how vaccines train the immune system.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Tell a story about a lighthouse keeper.",
    "Solve 3x^2 - 14x + 8 = 0 step by step.",
    "Plan three days in Lisbon on a small budget.",
    "Erkläre, warum der Himmel blau ist.",
    "Write an email that asks a landlord to repair the heating.",
    "What caused the fall of the Western Roman Empire?",
    "Write an SQL query for each customer's latest order, and explain it.",
    "Donne une recette de soupe à l'oignon.",
    "Compare index funds with government bonds.",
    "请介绍一下长城的历史。",
    "Write a poem about autumn rain.",
    "How do I find a memory leak in a Linux service?",
    "What does a non-compete clause do?",
    "Give a beginner a plan to run ten kilometres.",
)
NEW_TOKENS = 128


def unevenness(router_logits: torch.Tensor, top_k: int) -> float:
    """The standard deviation of the experts' tokens, over their mean."""
    chosen = router_logits.topk(top_k).indices.flatten()
    load = chosen.bincount(minlength=router_logits.shape[-1]).float()
    return float(load.std() / load.mean())


def routed_answers(name: str) -> tuple[list[torch.Tensor], int]:
    """Each layer's router logits for the tokens of the model's own answers, and its top-k."""
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chats = [[{"role": "user", "content": request}] for request in REQUESTS]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    steps: dict[torch.nn.Module, list[torch.Tensor]] = {}

    def record(router: torch.nn.Module, given: tuple[torch.Tensor], _: object) -> None:
        if len(given[0]) == len(REQUESTS):  # a step of decoding
            steps.setdefault(router, []).append(given[0] @ next(router.parameters()).T)

    for layer in model.model.layers:
        layer.block_sparse_moe.router.register_forward_hook(record)
    model.generate(**prompts, do_sample=True, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
    return [torch.cat(each) for each in steps.values()], model.config.num_experts_per_tok


def main() -> None:
    torch.manual_seed(0)
    layers, top_k = routed_answers(BY_ID["serve-granite-tp3"].trained)
    tokens, experts = layers[0].shape
    measured = torch.tensor([unevenness(each, top_k) for each in layers])

    def distance(skew: float) -> float:
        drawn = [unevenness(each, top_k) for each in logits(64, tokens, experts, skew)]
        return float((torch.tensor(drawn).mean() - measured.mean()).abs())

    skew = min((step / 20 for step in range(41)), key=distance)
    print(
        f"{tokens} tokens, {len(layers)} layers. The experts' loads vary by {measured.mean():.0%} "
        f"of their mean ({measured.min():.0%} to {measured.max():.0%}). SKEW = {skew}"
    )


if __name__ == "__main__":
    main()
