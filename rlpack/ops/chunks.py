"""Chunk size by token count: larger chunks run faster, smaller ones need less memory."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from rlpack.packing.arrays import check_positive


@dataclass(frozen=True)
class ChunkTable:
    """A batch gets the chunk of the first boundary that is at least its token count, else the last."""

    boundaries: Sequence[int]
    chunks: Sequence[int]

    def __post_init__(self) -> None:
        if len(self.boundaries) != len(self.chunks) or not self.chunks:
            raise ValueError(
                f"boundaries and chunks must be of equal length and not empty, got {self.boundaries} and {self.chunks}"
            )
        for boundary, chunk in zip(self.boundaries, self.chunks, strict=True):
            check_positive(boundary=boundary, chunk=chunk)
        if any(a >= b for a, b in pairwise(self.boundaries)):
            raise ValueError(f"boundaries must be sorted and distinct, got {self.boundaries}")
        if any(a > b for a, b in pairwise(self.chunks)):
            raise ValueError(f"chunks must be sorted, got {self.chunks}")

    def __call__(self, tokens: int) -> int:
        return self.chunks[min(bisect_left(self.boundaries, tokens), len(self.chunks) - 1)]
