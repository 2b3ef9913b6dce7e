"""Pieces: a prefix tree that is larger than the budget, cut so that each row is computed once.

A piece hands its keys and values to the pieces below it, and they add to the gradient of those.
So a piece goes forward before its descendants and backward after them, and it can wait in two ways:

- It *keeps* its graph. Nothing is repeated, but its rows count against the budget meanwhile.
- It is *held* as keys and values only, and runs again for its backward pass. The budget stays free,
  and passes finish in the order in which they start, as a pipeline needs.

What waits is the tree's trunk: the rows that have more rows below them than one piece holds. That
is the least that can wait. In a sample longer than the budget, the trunk is all but its end.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from rlpack.packing.arrays import Ints
from rlpack.packing.spec import Spec


@dataclass(frozen=True, eq=False)
class Piece:
    """A range of positions in each of some samples, which are in depth-first order."""

    samples: Ints
    starts: Ints
    """Earlier positions are in the pieces above this one."""
    lengths: Ints
    common: Ints
    """The leading rows of each range that are those of the range before it."""

    @classmethod
    def empty(cls) -> "Piece":
        """A dummy, which packs to one block of padding."""
        nothing = np.zeros(0, np.int64)
        return cls(nothing, nothing, nothing, nothing)

    @classmethod
    def whole(cls, lengths: Ints, order: Ints, common: Ints) -> "Piece":
        """All of a `PrefixTree` with these fields."""
        return cls(order, np.zeros_like(lengths), lengths[order], common)

    @classmethod
    def joined(cls, pieces: list["Piece"]) -> "Piece":
        """Whole trees of several pieces, as one."""
        samples = np.concatenate([piece.samples for piece in pieces])
        starts = np.concatenate([piece.starts for piece in pieces])
        lengths = np.concatenate([piece.lengths for piece in pieces])
        common = np.concatenate([piece.common for piece in pieces])
        order = samples.argsort()
        return cls(samples[order], starts[order], lengths[order], common[order])

    @property
    def own(self) -> Ints:
        """The rows that each sample adds."""
        return self.lengths - self.common

    def used_rows(self, spec: Spec) -> int:
        """Its THD slots together, before the padding at the end."""
        return int(spec.slots(self.own).sum())

    def select(self, members: Ints) -> "Piece":
        """Some of its samples, by their ascending places here, with all that they still share."""
        common = np.zeros_like(members)
        if len(members) > 1:
            # Two samples share the least of what the neighbours between them share.
            common[1:] = np.minimum.reduceat(self.common[: members[-1] + 1], members[:-1] + 1)
        return Piece(self.samples[members], self.starts[members], self.lengths[members], common)

    def unshared(self) -> "Piece":
        """The same ranges, each with rows of its own."""
        return Piece(self.samples, self.starts, self.lengths, np.zeros_like(self.common))

    def trees(self) -> list["Piece"]:
        """The parts that share no row."""
        roots = np.flatnonzero(self.common == 0).tolist()
        spans = map(slice, roots, [*roots[1:], len(self.samples)])
        return [
            Piece(self.samples[span], self.starts[span], self.lengths[span], self.common[span])
            for span in spans
        ]

    def split(self, upper_own: Ints) -> tuple["Piece", "Piece"]:
        """An upper and a lower piece. The upper takes this many of the rows that each sample adds.

        With any row, it must take all rows above that one.
        """
        cuts = np.zeros_like(self.lengths)
        cut = 0
        for member, (common, taken) in enumerate(zip(self.common, upper_own, strict=True)):
            cut = common + taken if taken else min(cut, common)
            cuts[member] = cut
        upper = Piece(self.samples, self.starts, cuts, np.minimum(self.common, cuts))
        lower_common = np.maximum(self.common - cuts, 0)
        lower = Piece(self.samples, self.starts + cuts, self.lengths - cuts, lower_common)
        return upper.without_empty(), lower.without_empty()

    def without_empty(self) -> "Piece":
        """Without the samples that have no position in it."""
        return self.select(np.flatnonzero(self.lengths))


class Action(Enum):
    """What a step does with its piece."""

    RUN = auto()
    """Forward and backward. Nothing lies below it."""
    KEEP = auto()
    """Forward. It waits with its graph."""
    RELEASE = auto()
    """The backward pass of a kept piece."""
    HOLD = auto()
    """Forward without a graph. Only its keys and values wait."""
    RERUN = auto()
    """Forward and backward of a held piece."""

    @property
    def waits(self) -> bool:
        """Whether the piece goes on the stack of those that wait."""
        return self in (Action.KEEP, Action.HOLD)

    @property
    def resumes(self) -> bool:
        """Whether the piece comes off that stack."""
        return self in (Action.RELEASE, Action.RERUN)


class Step(NamedTuple):
    """One thing that a rank does."""

    action: Action
    piece: Piece
    depth: int = 0
    """How many pieces wait above it. A dummy ignores them."""

    @property
    def is_dummy(self) -> bool:
        return len(self.piece.samples) == 0
