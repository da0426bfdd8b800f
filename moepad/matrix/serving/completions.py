"""Greedy completions from a server, with the logprob of every token."""

from typing import NamedTuple

from moepad.matrix import live
from moepad.matrix.serving.launch import Server

NEW_TOKENS = 6


class Completion(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    """Of every token but the first."""
    text: str


def complete(server: Server, prompt: list[int], dp_rank: int) -> Completion:
    body = {
        "model": "moepad",
        "prompt": prompt,
        "max_tokens": NEW_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": 0,
        "prompt_logprobs": 0,
        "return_tokens_as_token_ids": True,
    }
    headers = {"X-data-parallel-rank": str(dp_rank)}
    answer = live.post(f"{server.url}/v1/completions", body, server.time_left, **headers)
    choice = answer["choices"][0]
    scored = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
    logprobs = [top[str(token)]["logprob"] for token, top in scored]
    new = [int(token.removeprefix("token_id:")) for token in choice["logprobs"]["tokens"]]
    logprobs += choice["logprobs"]["token_logprobs"]
    return Completion([*prompt, *new], logprobs, choice["text"])
