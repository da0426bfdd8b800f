"""Whole engines of one rank, for the tests of what the plugin records of them."""

from contextlib import suppress

import torch
from rank_engine import _answers, start

from moepad.shared import fix_log


def _has_dummies(llm):
    return llm.collective_rpc("moepad_status")[0]["dummy_weights"]


def dummy_then_real(rank, scratch, folder, port):
    llm = start(rank, folder, 1, port, {"load_format": "dummy"})
    before = _has_dummies(llm)
    llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
    llm.llm_engine.vllm_config.load_config.load_format = "auto"
    llm.collective_rpc("reload_weights")
    return [before, _has_dummies(llm)]


def two_engines(rank, scratch, folder, port):
    engines = [start(rank, folder, 1, port, {"load_format": each}) for each in ("dummy", "auto")]
    return [_has_dummies(each) for each in engines]


def answer_after_a_refusal(rank, scratch, folder, port):
    llm = start(rank, folder, 1, port, {})
    with suppress(fix_log.RefusedError):
        llm.apply_model(lambda _: fix_log.refuse_weights("align-shards", "these weights are wrong"))
    return _answers(llm)


def update_in_the_kernels_format(rank, scratch, folder, port, ranks, settings):
    """Sends each rank its own weights back. Gives the error, if any."""
    llm = start(rank, folder, ranks, port, settings)
    [weights] = llm.apply_model(lambda m: [(n, p.data.clone()) for n, p in m.named_parameters()])
    given = {"weights_iterator": weights, "is_checkpoint_format": False}
    try:
        with torch.no_grad():
            llm.collective_rpc("reload_weights", kwargs=given)
    except fix_log.RefusedError as error:
        _answers(llm)  # it still serves
        return str(error)
    return ""
