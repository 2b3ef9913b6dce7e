"""Alignment: the smallest padded sizes that a recipe and a parallel layout accept.

Of T padded tokens a matrix product sees T/cp rows, and a sequence-parallel shard T/(cp*tp). The
recipe names what each must divide by. Zigzag context parallelism cuts every slot into 2*cp chunks.
No recipe constrains a single sequence.
"""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, lcm

from rlpack.errors import InputError
from rlpack.packing.arrays import Ints, check_positive
from rlpack.packing.recipes import RECIPES

LAYOUTS = ("thd", "bshd")


def round_up(size: int, multiple: int) -> int:
    """The least multiple that holds `size`."""
    return size + -size % multiple


def check_layout(layout: str) -> None:
    """Raise an `InputError` unless it is `thd` or `bshd`."""
    if layout not in LAYOUTS:
        raise InputError(f"unknown layout {layout!r}; choose from {', '.join(LAYOUTS)}")


@dataclass(frozen=True, kw_only=True)
class Spec:
    """What a packing is aligned to. It sets padding only, and turns no FP8 arithmetic on.

    Raises:
        InputError: The recipe is unknown, or a size is not a positive integer.
    """

    recipe: str = "blockwise"
    """`none`, or the FP8 recipe whose alignment to keep."""
    tp: int = 1
    """Tensor-parallel ranks. They matter only with `sequence_parallel`."""
    cp: int = 1
    """Context-parallel ranks."""
    sequence_parallel: bool = False
    """Whether the tensor-parallel ranks split the rows between the matrix products."""
    sequence_multiple: int = 1
    """An extra multiple for every THD slot and for the BSHD width."""
    total_multiple: int = 1
    """An extra multiple for the row count before the context-parallel cut."""
    buckets: tuple[int, ...] = ()
    """Static shapes: the THD total or BSHD width grows to the first bucket that holds it."""

    def __post_init__(self) -> None:
        if self.recipe not in RECIPES:
            raise InputError(f"unknown recipe {self.recipe!r}; choose from {', '.join(RECIPES)}")
        check_positive(
            tp=self.tp,
            cp=self.cp,
            sequence_multiple=self.sequence_multiple,
            total_multiple=self.total_multiple,
        )
        for bucket in self.buckets:
            check_positive(bucket=bucket)
        object.__setattr__(self, "buckets", tuple(sorted(self.buckets)))

    def slots(self, lengths: Ints) -> Ints:
        """THD: the rows that each sequence occupies."""
        padding = -lengths % self._slot_multiple
        return lengths + padding

    def total(self, rows: int) -> int:
        """THD: the padded row count T for slots that add up to `rows`."""
        return self._fit(rows, lcm(self._slot_multiple, self._total_multiple))

    def width(self, longest: int, count: int) -> int:
        """BSHD: the padded width of `count` samples, the longest of which has this length."""
        # The count supplies part of the multiple that the total needs.
        still_needed = self._total_multiple // gcd(self._total_multiple, count)
        shards = self.cp * self._sequence_shards
        return self._fit(longest, lcm(self._slot_multiple, shards, still_needed))

    @cached_property
    def _sequence_shards(self) -> int:
        return self.tp if self.sequence_parallel else 1

    @cached_property
    def _slot_multiple(self) -> int:
        zigzag_chunks = 2 * self.cp if self.cp > 1 else 1
        return lcm(zigzag_chunks, self.sequence_multiple)

    @cached_property
    def _total_multiple(self) -> int:
        recipe = RECIPES[self.recipe]
        on_a_rank = lcm(recipe.product_rows, self._sequence_shards * recipe.shard_rows)
        return lcm(self.cp * on_a_rank, self.total_multiple)

    def _fit(self, size: int, multiple: int) -> int:
        for bucket in self.buckets:
            aligned = round_up(bucket, multiple)
            if size <= aligned:
                return aligned
        return round_up(max(size, 1), multiple)
