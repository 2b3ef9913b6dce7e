"""A mini-batch on the host, and the micro-batches that its steps become."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from rlpack.packing.ancestors import Ancestors
from rlpack.packing.arrays import Bools, Ints, boundaries, ranges, upload
from rlpack.packing.packed import Packed
from rlpack.packing.pieces import Action, Piece, Step
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.ragged import Ragged
from rlpack.packing.ranks import from_every_rank
from rlpack.packing.request import Request, Targets
from rlpack.packing.schedule import (
    Packing,
    Schedule,
    forward_only,
    in_groups,
    in_lockstep,
    schedule,
    with_dummies,
)


@dataclass(frozen=True, eq=False)
class Batch:
    """Samples end to end, and how they are to be packed."""

    ids: Ints
    """[N]."""
    lengths: Ints
    """[B]."""
    packing: Packing

    @cached_property
    def starts(self) -> Ints:
        """[B + 1]: each sample's first token, then N."""
        return boundaries(self.lengths)

    def tokens_of(self, samples: Ints) -> Ints:
        """The numbers of all tokens of these samples."""
        return ranges(self.starts[samples], self.lengths[samples])

    def work(self, request: Request, training: bool) -> "Work":
        """All of it for one rank. In lockstep every rank calls this, with a batch of its own."""
        packing = self.packing
        tree = self.tree(request.wanted)
        made = schedule(tree, packing, 1, training)
        if not packing.lockstep:
            return Work(self, request, made.samples[0], made.steps[0])

        # A turn lasts as long as its largest step, so small steps beat large ones and dummies.
        runs = sum(step.action is Action.RUN and not step.is_dummy for step in made.steps[0])
        most_runs = max(from_every_rank(runs))
        if runs < most_runs:
            made = schedule(tree, packing, 1, training, least_runs=most_runs)
        steps = [step for step in made.steps[0] if not step.is_dummy]
        turns = in_lockstep(from_every_rank([step.action for step in steps]))
        steps = in_groups(with_dummies(steps, turns), packing.step_multiple)
        return Work(self, request, made.samples[0], steps)

    def at_once(self, request: Request, device: torch.device) -> "MicroBatch":
        """All of it as one micro-batch, whatever the budget."""
        step = Step(Action.RUN, self.as_one_piece(request.wanted))
        work = Work(self, request, np.arange(len(self.lengths)), [step])
        return next(work.micro_batches(device))

    def as_one_piece(self, wanted: Bools) -> Piece:
        """The rows of `at_once`."""
        tree = self.tree(wanted)
        piece = Piece.whole(tree.lengths, tree.order, tree.common).without_empty()
        return piece if self.packing.cost.gains(piece) else piece.unshared()

    def schedule(self, wanted: Bools, dp: int, training: bool) -> Schedule:
        """The steps of each of `dp` ranks, to predict the wanted ones of the N tokens."""
        return schedule(self.tree(wanted), self.packing, dp, training)

    def tree(self, wanted: Bools) -> PrefixTree:
        """The rows to compute.

        A row's job is to predict the next token. So samples share a row only if they share that
        token too, and a sample needs no row from its last wanted token on.
        """
        ids = self.ids
        lengths = self.lengths
        if self.packing.trim:
            lengths = self._lengths_to_last(wanted)
            if (lengths < self.lengths).any():
                ids = ids[ranges(self.starts[:-1], lengths)]
        if self.packing.shares:
            tree = PrefixTree.of(ids, lengths, self.packing.cost)
        else:
            tree = PrefixTree.unshared(lengths)
        rows = np.maximum(lengths - 1, 0) if self.packing.trim else lengths
        return PrefixTree(rows, tree.order, np.maximum(tree.common - 1, 0))

    def _lengths_to_last(self, wanted: Bools) -> Ints:
        # Token 0 is never wanted, so it stands for "none before".
        tokens = np.concatenate([[0], np.flatnonzero(wanted)])
        last = tokens[np.maximum(tokens.searchsorted(self.starts[1:]) - 1, 0)]
        has_any = last > self.starts[:-1]
        return np.where(has_any, last + 1 - self.starts[:-1], 0)


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """What one step runs on one context-parallel rank."""

    step: Step
    packed: Packed
    targets: Targets
    ancestors: Ancestors | None
    """The rows of waiting pieces that it attends to, if any."""


@dataclass(frozen=True, eq=False)
class Work:
    """What one data-parallel rank is to compute."""

    batch: Batch
    request: Request
    """For the batch's N tokens."""
    samples: Ints
    """The batch's number for each sample that the steps name."""
    steps: list[Step]

    def forward_only(self) -> "Work":
        """The same rows without their backward passes."""
        packing = self.batch.packing
        same_count = packing.lockstep or packing.step_multiple > 1
        return replace(self, steps=forward_only(self.steps, same_count=same_count))

    def micro_batches(self, device: torch.device, cp_rank: int = 0) -> Iterator[MicroBatch]:
        """Pack each step as its turn comes."""
        waiting: list[MicroBatch] = []
        for step in self.steps:
            if step.is_dummy:
                yield self._pack(step, [], device, cp_rank)
            elif step.action.resumes:
                del waiting[step.depth + 1 :]
                yield replace(waiting.pop(), step=step)
            else:
                del waiting[step.depth :]
                micro_batch = self._pack(step, waiting, device, cp_rank)
                if step.action.waits:
                    waiting.append(micro_batch)
                yield micro_batch

    def _pack(
        self, step: Step, waiting: list[MicroBatch], device: torch.device, cp_rank: int
    ) -> MicroBatch:
        piece = step.piece
        batch = self.batch
        inputs = ranges(batch.starts[self.samples[piece.samples]] + piece.starts, piece.lengths)
        index = batch.packing.index_map(piece)
        ids = upload(batch.ids[inputs], device)
        packed = Packed(ids, Ragged(piece.lengths), index, batch.packing.layout, cp_rank)

        # No sample's first token is wanted, so the last input may look at token 0.
        following = (inputs + 1) % max(len(batch.ids), 1)
        predicting = np.flatnonzero(self.request.wanted[following])
        tokens = following[predicting]
        targets = Targets(
            tokens=tokens,
            places=index.places[predicting],
            predictions=index.rows[predicting],
            labels=upload(batch.ids[tokens], device),
            sample_starts=predicting.searchsorted(boundaries(piece.lengths)),
            request=self.request.select(tokens, device),
        )
        above = [(held.step.piece, held.packed.index) for held in waiting]
        return MicroBatch(step, packed, targets, Ancestors.of(piece, index, above))
