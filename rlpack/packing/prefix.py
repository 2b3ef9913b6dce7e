"""The prefix tree of a batch, found from the tokens alone.

Sorting the samples puts them in the tree's depth-first order. The tree is then one number a
sample: how many leading tokens it has in common with the sample before it.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rlpack.packing.arrays import Ints, boundaries
from rlpack.packing.cost import Cost


@dataclass(frozen=True, eq=False)
class PrefixTree:
    lengths: Ints
    """[B], in the batch's order."""
    order: Ints
    """[B]: the samples, depth first."""
    common: Ints
    """[B]: the tokens that sample order[i] shares with sample order[i - 1]; 0 where that does not pay."""

    @classmethod
    def of(cls, tokens: np.ndarray, lengths: Ints, cost: Cost) -> "PrefixTree":
        """`tokens` is [N]: the samples, one after another."""
        samples = [tokens[start:end] for start, end in pairwise(boundaries(lengths).tolist())]
        order = sorted(range(len(samples)), key=lambda i: samples[i].tobytes())
        common = np.zeros(len(order), np.int64)
        common[1:] = [_common_length(samples[a], samples[b]) for a, b in pairwise(order)]
        return cls(lengths, np.array(order, np.int64), common * cost.pays(common, lengths[order]))

    @classmethod
    def unshared(cls, lengths: Ints) -> "PrefixTree":
        return cls(lengths, np.arange(len(lengths)), np.zeros_like(lengths))


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    size = min(len(a), len(b))
    differs = a[:size] != b[:size]
    first = int(differs.argmax()) if size else 0
    return first if size and differs[first] else size
