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
    """The shared prefixes of B samples.

    Attributes:
        lengths: [B]: the tokens in each sample, in the batch's order.
        order: [B]: the samples, depth first.
        common: [B]: the tokens that sample order[i] shares with sample order[i - 1], or 0 where
            sharing does not pay.
    """

    lengths: Ints
    order: Ints
    common: Ints

    @classmethod
    def of(cls, tokens: np.ndarray, lengths: Ints, cost: Cost) -> "PrefixTree":
        """Find the tree of a batch.

        Args:
            tokens: [N]: the token ids of the samples, one sample after another.
            lengths: [B]: the tokens in each sample.
            cost: Decides which prefixes are worth sharing.
        """
        edges = boundaries(lengths).tolist()
        samples = [tokens[start:end] for start, end in pairwise(edges)]
        # Bytes compare quickly. Their order is not that of the ids, but any order groups prefixes.
        order = sorted(range(len(samples)), key=lambda sample: samples[sample].tobytes())
        common = np.zeros(len(order), np.int64)
        common[1:] = [
            _common_length(samples[earlier], samples[later]) for earlier, later in pairwise(order)
        ]
        common *= cost.pays(common, lengths[order])
        return cls(lengths, np.array(order, np.int64), common)

    @classmethod
    def unshared(cls, lengths: Ints) -> "PrefixTree":
        """The tree in which samples of these lengths share nothing, and keep their order."""
        return cls(lengths, order=np.arange(len(lengths)), common=np.zeros_like(lengths))


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    if size == 0:
        return 0
    differs = first[:size] != second[:size]
    first_difference = int(differs.argmax())  # also 0 if there is none
    return first_difference if differs[first_difference] else size
