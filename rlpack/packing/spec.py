"""Alignment: the smallest padded sizes that a recipe and a parallel layout accept.

Of T padded tokens a matrix product sees T/cp rows, which must divide by the recipe's g. A
sequence-parallel shard holds T/(cp*tp) rows, which must divide by its r. Zigzag context
parallelism cuts every slot into 2*cp chunks. No recipe constrains a single sequence.
"""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, lcm

from rlpack.packing.arrays import Ints, check_positive
from rlpack.packing.recipes import RECIPES

LAYOUTS = ("thd", "bshd")


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"unknown layout {layout!r}; choose from {', '.join(LAYOUTS)}")


@dataclass(frozen=True, kw_only=True)
class Spec:
    """What a packing is aligned to. It sets padding only and turns no FP8 arithmetic on."""

    recipe: str = "blockwise"
    tp: int = 1
    cp: int = 1
    sequence_parallel: bool = False
    sequence_multiple: int = 1
    """An extra multiple for every THD slot and for the BSHD width."""
    total_multiple: int = 1
    """An extra multiple for the row count before the context-parallel cut."""
    buckets: tuple[int, ...] = ()
    """Static shapes: the THD total or BSHD width grows to the first bucket that holds it."""

    def __post_init__(self) -> None:
        if self.recipe not in RECIPES:
            raise ValueError(f"unknown recipe {self.recipe!r}; choose from {', '.join(RECIPES)}")
        check_positive(tp=self.tp, cp=self.cp, sequence_multiple=self.sequence_multiple)
        check_positive(total_multiple=self.total_multiple)
        for bucket in self.buckets:
            check_positive(bucket=bucket)
        object.__setattr__(self, "buckets", tuple(sorted(self.buckets)))

    @cached_property
    def _sequence_shards(self) -> int:
        return self.tp if self.sequence_parallel else 1

    @cached_property
    def _slot_multiple(self) -> int:
        return lcm(2 * self.cp if self.cp > 1 else 1, self.sequence_multiple)

    @cached_property
    def _row_multiple(self) -> int:
        g, r = RECIPES[self.recipe][:2]
        return lcm(self.cp * lcm(g, self._sequence_shards * r), self.total_multiple)

    def slots(self, lengths: Ints) -> Ints:
        """THD: the rows that each sequence occupies."""
        return lengths + -lengths % self._slot_multiple

    def total(self, rows: int) -> int:
        """THD: the padded row count T for slots that add up to `rows`."""
        return self._fit(rows, lcm(self._slot_multiple, self._row_multiple))

    def width(self, longest: int, count: int) -> int:
        """BSHD: the padded width of `count` rows."""
        per_row = self._row_multiple // gcd(self._row_multiple, count)
        return self._fit(
            longest, lcm(self._slot_multiple, self.cp * self._sequence_shards, per_row)
        )

    def _fit(self, size: int, multiple: int) -> int:
        for bucket in self.buckets:
            if size <= (aligned := round_up(bucket, multiple)):
                return aligned
        return round_up(max(size, 1), multiple)
