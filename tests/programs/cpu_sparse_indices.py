"""Plain torch for the Triton kernels that say which keys each token of DeepSeek-V4 attends to.

They have a program for each token, and the interpreter would take seconds over one prompt.
"""

import ctypes

import torch


def slots_of(blocks, places, size):
    return blocks[places // size].long() * size + places % size


def window_slots(
    out, lengths, window, _, __, ___, starts, seq_lens, requests, is_valid, table, size,
    replay_starts, num_tokens, token_offset, has_image=False,
):  # fmt: skip
    assert not has_image
    out[:num_tokens], lengths[:num_tokens] = -1, 0
    for row, token in enumerate(range(token_offset, token_offset + num_tokens)):
        if is_valid[token]:
            request = int(requests[token])
            stop = int(seq_lens[request] - starts[request + 1]) + token + 1
            places = torch.arange(max(stop - window, int(replay_starts[request])), stop)
            out[row, 0, : len(places)] = slots_of(table[request], places, size)
            lengths[row] = len(places)


def chosen_and_window(
    chosen, starts, seq_lens, gather_lens, window, ratio, most, stride, window_offset, out, **_
):
    """A request has `stride` gathered rows: its compressed keys, and then its latest ones."""
    (indices, lengths), token = out, 0
    indices.fill_(-1)
    for request, (count, end) in enumerate(zip(starts.diff(), seq_lens.tolist(), strict=True)):
        first = end - int(gather_lens[request])
        for stop in range(end - int(count) + 1, end + 1):
            compressed = chosen[token, : most and min(stop // ratio, most)]
            latest = torch.arange(max(stop - window, first), stop) - first + window_offset
            own = torch.cat([compressed, latest])
            indices[token, : len(own)] = own.where(own < 0, own + request * stride)
            lengths[token], token = len(own), token + 1
    return out


def _rows(scores, starts, stops, repeat):
    for index, row in enumerate(scores):
        yield row[0 if starts is None else starts[index // repeat] : stops[index // repeat]]


def choose_blocks(scores, starts, stops, most, size, out, repeat=1, **unused):
    """V4.1's candidates: the blocks with the best keys, and always the newest."""
    out.fill_(-1)
    for row, own in zip(_rows(scores, starts, stops, repeat), out, strict=True):
        if len(row):
            best = torch.nn.functional.max_pool1d(row[None], size, ceil_mode=True)[0]
            best[-1] = torch.inf
            own[: len(best)] = best.topk(min(most, len(best))).indices


def keep_blocks(scores, starts, stops, blocks, size, repeat=1):
    for row, own in zip(_rows(scores, starts, stops, repeat), blocks, strict=True):
        row[~torch.isin(torch.arange(len(row)) // size, own)] = -torch.inf


def zero_blocks(zeroer, blocks):
    """Strides and sizes are in words of four bytes."""
    addresses, strides, sizes = (each.tolist() for each in zeroer._meta[:3])
    for address, stride, size in zip(addresses, strides, sizes, strict=True):
        for block in blocks:
            ctypes.memset(address + 4 * block * stride, 0, 4 * size)
