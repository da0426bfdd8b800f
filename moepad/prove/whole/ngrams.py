"""Cuts down Qwen3.8-Flash-Next's table of n-grams, which has 51 billion weights.

Each of a layer's n-gram heads has a prime number of rows: the next that no earlier head has, from
`ngram_vocab_size_base` on.
"""

import copy
import re
from collections.abc import Iterator
from itertools import count, islice
from math import isqrt

from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.model import text_config
from moepad.prove.whole.shrink import Description
from moepad.shared.padding import round_up

_SHARD = re.compile(r".*layers\.(\d+)\..*ngram_embedding\.shard_(\d+)\.weight")
_HASHING = ("layer_multipliers", "ngram_heads_offsets", "ngram_heads_vocab_sizes")
"""vLLM derives these from the config, unless the checkpoint has them."""
_SMALL_BASE, _BASES_TRIED = 1000, 1000


def _primes_from(first: int) -> Iterator[int]:
    return (n for n in count(first) if all(n % factor for factor in range(2, isqrt(n) + 1)))


def _rows(text: Json, base: int, table: int) -> int:
    heads = (text["ngram_size"] - 1) * text["heads_per_ngram"]
    own = islice(_primes_from(base), table * heads, (table + 1) * heads)
    return round_up(sum(own), text["make_ngram_vocab_size_divisible_by"])


def with_small_ngrams(full: Description, completed: Json, ranks: int) -> Description:
    """Each table is one shard, and the first keeps its rest over the ranks. `completed` is the
    language model's config with its defaults."""
    shards = {name: found for name in full.headers if (found := _SHARD.fullmatch(name))}
    if not shards:
        return full
    rest = _rows(completed, completed["ngram_vocab_size_base"], 0) % ranks
    bases = range(_SMALL_BASE, _SMALL_BASE + _BASES_TRIED)
    base = next((n for n in bases if _rows(completed, n, 0) % ranks == rest), _SMALL_BASE)
    config, layers = copy.deepcopy(full.config), sorted({int(x[1]) for x in shards.values()})
    text_config(config).update(ngram_vocab_size_base=base, split_ngram_parts=1)
    headers = {}
    for name, header in full.headers.items():
        if name not in shards and not name.endswith(_HASHING):
            headers[name] = header
        elif name in shards and int(shards[name][2]) == 0:
            rows = _rows(completed, base, layers.index(int(shards[name][1])))
            headers[name] = header._replace(shape=(rows, *header.shape[1:]))
    return Description(config, headers)
