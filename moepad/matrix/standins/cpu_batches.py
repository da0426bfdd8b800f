"""Plain torch for the compiled ops with which vLLM's CPU runners lay out a batch.

Enough for greedy decoding without drafts. A request's `row` is its place in the runner's tables.
"""

from collections.abc import Iterator
from typing import Any

import torch

from moepad.harness import compat


def _requests(rows: Any, starts: Any) -> Iterator[tuple[int, slice]]:
    """Each request's row, and where its tokens are in the batch."""
    bounds = starts.tolist()
    for index, row in enumerate(rows.tolist()):
        yield row, slice(bounds[index], bounds[index + 1])


def _positions(computed: Any, span: slice) -> Any:
    return torch.arange(span.stop - span.start) + int(computed)


def slot_mapping(
    table: Any, slots: Any, rows: Any, starts: Any, positions: Any, block_size: int,
    enabled: bool = True, unused: int = -1,
) -> None:  # fmt: skip
    slots.fill_(unused)
    for row, span in _requests(rows, starts) if enabled else ():
        own = positions[span]
        # A ring's table is shorter than the text, and its backend works out the slots again.
        blocks = table[row, (own // block_size).clamp(max=table.shape[1] - 1)]
        slots[span] = blocks * block_size + own % block_size


def _v1_slot_mapping(blocks: Any, requests: int, starts: Any, positions: Any) -> None:
    table, slots = blocks.block_table.gpu, blocks.slot_mapping.gpu
    slot_mapping(table, slots, torch.arange(requests), starts, positions, blocks.block_size)


def gather_blocks(table: Any, output: Any, rows: Any, counts: Any, _: int) -> None:
    for index, row in enumerate(rows.tolist()):
        output[index, : counts[row]] = table[row, : counts[row]]


def prompt_inputs(
    inputs: Any, _: Any, rows: Any, starts: Any, tokens: Any, prompt_lengths: Any, computed: Any
) -> None:
    for row, span in _requests(rows, starts):
        if computed[row] < prompt_lengths[row]:
            inputs[span] = tokens[row, _positions(computed[row], span)]


def positions_and_lengths(
    rows: Any, starts: Any, computed: Any, positions: Any, lengths: Any
) -> None:
    lengths.zero_()
    for index, (row, span) in enumerate(_requests(rows, starts)):
        positions[span] = _positions(computed[row], span)
        lengths[index] = positions[span.stop - 1] + 1


def decode_inputs(
    inputs: Any, rows: Any, last_sampled: Any, starts: Any, lengths: Any, prompt_lengths: Any,
    *_: Any,
) -> Any:  # fmt: skip
    """Returns the places in the batch whose logits are sampled."""
    ends = starts[1 : len(rows) + 1].long() - 1
    decoding = lengths[: len(rows)] > prompt_lengths[rows]
    inputs[ends[decoding]] = last_sampled.flatten()[rows[decoding]].to(inputs.dtype)
    return ends


def prompt_targets(count: int, starts: Any, rows: Any, computed: Any, tokens: Any) -> Any:
    """The token that follows each one in the batch."""
    targets = torch.zeros(count, dtype=torch.int64)
    for row, span in _requests(rows, starts):
        targets[span] = tokens[row, _positions(computed[row] + 1, span)]
    return targets


def record_step(
    rows: Any, computed: Any, last_sampled: Any, _: Any, sampled: Any, kept: Any, __: Any,
    starts: Any, tokens: Any, totals: Any,
) -> None:  # fmt: skip
    for index, (row, span) in enumerate(_requests(rows, starts)):
        computed[row] += span.stop - span.start
        if kept[index]:
            last_sampled[row] = tokens[row, totals[row]] = sampled[index, 0]
            totals[row] += 1


def _greedy(logits: Any, *_: Any) -> Any:
    return logits.argmax(-1)


def install() -> None:
    vars(torch.ops._C)["greedy_argmax"] = _greedy
    if compat.has_v1_runner():
        from vllm.v1.worker.block_table import BlockTable

        BlockTable.compute_slot_mapping = _v1_slot_mapping
        return
    from vllm import _cpu_ops

    vars(_cpu_ops).update(
        compute_slot_mapping_cpu=slot_mapping,
        gather_block_table_cpu=gather_blocks,
        prepare_prefill_inputs_cpu=prompt_inputs,
        prepare_pos_seq_lens_cpu=positions_and_lengths,
        combine_sampled_and_draft_tokens_cpu=decode_inputs,
        get_prompt_logprobs_token_ids_cpu=prompt_targets,
        post_update_cpu=record_step,
        gumbel_sample_cpu=_greedy,
    )
