"""Chunk size by token count: larger chunks run faster, smaller ones need less memory."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from rlpack.errors import InputError
from rlpack.packing.arrays import check_positive


@dataclass(frozen=True)
class ChunkTable:
    """How many rows to compute at a time, by the number of tokens in the batch.

    A batch gets the chunk of the first boundary that is at least its token count. A batch past
    the last boundary gets the last chunk.

    Args:
        boundaries: Token counts, strictly increasing.
        chunks: The rows to compute at a time, one for each boundary, never decreasing.

    Raises:
        InputError: The lists are empty, differ in length, are out of order, or hold anything but
            positive integers.
    """

    boundaries: Sequence[int]
    chunks: Sequence[int]

    def __post_init__(self) -> None:
        if len(self.boundaries) != len(self.chunks) or not self.chunks:
            raise InputError(
                "boundaries and chunks must be of equal length and not empty, "
                f"got {self.boundaries} and {self.chunks}"
            )
        for boundary, chunk in zip(self.boundaries, self.chunks, strict=True):
            check_positive(boundary=boundary, chunk=chunk)
        if any(earlier >= later for earlier, later in pairwise(self.boundaries)):
            raise InputError(f"boundaries must be sorted and distinct, got {self.boundaries}")
        if any(earlier > later for earlier, later in pairwise(self.chunks)):
            raise InputError(f"chunks must be sorted, got {self.chunks}")

    def __call__(self, tokens: int) -> int:
        """Look up a batch's chunk size.

        Args:
            tokens: The number of tokens in the batch.

        Returns:
            The rows to compute at a time.
        """
        entry = bisect_left(self.boundaries, tokens)
        last_entry = len(self.chunks) - 1
        return self.chunks[min(entry, last_entry)]
