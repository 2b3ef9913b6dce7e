"""Decide what each rank does with a mini-batch, step by step, and with no collective.

`plan` deals the samples to ranks. Each rank then takes the cheapest of a few ways to run its share:
whole samples that repeat their prefixes, pieces that are kept, pieces that are held, or no sharing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from rlpack.packing.arrays import Ints
from rlpack.packing.cost import Cost
from rlpack.packing.index_map import IndexMap
from rlpack.packing.pieces import Action, Piece, Step
from rlpack.packing.planner import Plan, plan
from rlpack.packing.planning.trunks import held_steps, kept_steps
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.spec import Spec, check_layout, round_up

DEFAULT_BUDGET = 8192
FORWARD_SHARE = 1 / 3  # of the work of a forward and a backward pass


@dataclass(frozen=True, kw_only=True)
class Packing:
    """How a model wants its batches."""

    spec: Spec = Spec()
    layout: str = "thd"
    share_prefix: bool = True
    max_tokens: int | None = None
    """Padded rows alive on one rank. None: 8,192, or what the longest sample needs."""
    cost: Cost = Cost()
    trim: bool = True
    """Whether to leave out work that no wanted output needs. Router statistics need it all."""
    pipelined: bool = False
    """Whether backward passes must come in the order of their forward passes."""
    step_multiple: int = 1
    """An interleaved pipeline takes its steps in groups."""
    lockstep: bool = False
    """Whether data-parallel ranks meet within a pass, and so must all do the same kind of step."""

    def __post_init__(self) -> None:
        check_layout(self.layout)

    @property
    def shares(self) -> bool:
        """Whether common prefixes are stored once."""
        return self.share_prefix and self.layout == "thd"

    def budget(self, lengths: Ints) -> int:
        """`max_tokens`, or its default for samples of these lengths."""
        if self.max_tokens is not None:
            return self.max_tokens
        return max(DEFAULT_BUDGET, self.budget_for_whole(lengths))

    def budget_for_whole(self, lengths: Ints) -> int:
        """The least budget under which no sample needs to be cut."""
        longest = int(lengths.max(initial=0))
        return self.spec.width(longest, 1) // self.spec.cp

    def rows(self, piece: Piece) -> int:
        """A piece's padded rows, before the context-parallel cut."""
        if self.layout == "thd":
            return self.spec.total(piece.used_rows(self.spec))
        count = max(len(piece.samples), 1)
        return count * self.spec.width(int(piece.lengths.max(initial=0)), count)

    def index_map(self, piece: Piece) -> IndexMap:
        """Where a piece's tokens lie among those rows."""
        if self.layout == "bshd":
            return IndexMap.bshd(piece.lengths, self.spec)
        tree = PrefixTree(piece.lengths, np.arange(len(piece.lengths)), piece.common)
        return replace(IndexMap.shared(tree, self.spec), first_positions=piece.starts)

    def price(self, steps: Sequence[Step]) -> float:
        """What these steps cost, in the units of `Cost`."""
        total = 0.0
        for action, piece, _ in steps:
            if action is not Action.RELEASE:
                work = self.cost.of_piece(piece, self.rows(piece), self.spec.cp)
                total += FORWARD_SHARE * work if action is Action.HOLD else work
        return total


@dataclass(frozen=True, eq=False)
class Schedule:
    """What each data-parallel rank does."""

    samples: list[Ints]
    """Each rank's. Its pieces number them by their place here."""
    steps: list[list[Step]]
    summary: Plan
    """The same in figures. It counts a held piece once."""


def schedule(
    tree: PrefixTree, packing: Packing, dp: int, training: bool, least_runs: int = 1
) -> Schedule:
    """Lay a mini-batch out over `dp` ranks.

    Args:
        tree: The rows to compute.
        packing: The model's wishes.
        dp: The number of data-parallel ranks.
        training: Whether there are backward passes.
        least_runs: Into how many micro-batches to cut whole samples, if fewer would hold them.

    Raises:
        InputError: The budget holds no block of rows, or in BSHD not the longest sample.
    """
    spec = packing.spec
    budget = packing.budget(tree.lengths)
    whole_budget = budget
    if packing.layout == "thd":
        plan([], spec, budget)  # refuses a budget that holds nothing
        whole_budget = max(budget, packing.budget_for_whole(tree.lengths))
    dealt = plan(
        tree, spec, whole_budget, dp, packing.layout, multiple_of=least_runs, cost=packing.cost
    )

    place_of_sample = tree.order.argsort()
    everything = Piece.whole(tree.lengths, tree.order, tree.common)
    samples = []
    steps = []
    for micro_batches in dealt.ranks:
        places = np.sort(place_of_sample[list(chain.from_iterable(micro_batches))])
        share = everything.select(places)
        samples.append(share.samples)
        share = Piece(np.arange(len(places)), share.starts, share.lengths, share.common)
        whole = []
        for members in micro_batches:
            piece = share.select(np.sort(places.searchsorted(place_of_sample[members])))
            whole.append(Step(Action.RUN, piece.without_empty()))
        steps.append(_cheapest(share.without_empty(), whole, packing, budget * spec.cp, training))

    if packing.lockstep:
        kinds = in_lockstep([[step.action for step in rank] for rank in steps])
        steps = [with_dummies(rank, kinds) for rank in steps]
    steps = [in_groups(rank, packing.step_multiple) for rank in steps]
    return Schedule(samples, steps, _summarise(samples, steps, packing))


def forward_only(steps: Sequence[Step], *, same_count: bool) -> list[Step]:
    """The steps of a pass without a loss. With `same_count`, dummies stand in for the others."""
    kept = []
    for step in steps:
        if step.action.waits:
            kept.append(step._replace(action=Action.KEEP))
        elif not step.action.resumes:
            kept.append(step)
        elif same_count:
            kept.append(Step(Action.RUN, Piece.empty()))
    return kept


def in_groups(steps: list[Step], size: int) -> list[Step]:
    """The steps, and dummies to fill the last of at least one group of this size."""
    missing = round_up(max(len(steps), 1), size) - len(steps)
    return steps + [Step(Action.RUN, Piece.empty())] * missing


def in_lockstep(ranks: Sequence[Sequence[Action]]) -> list[Action]:
    """HOLD or RUN for each turn, such that every rank can take its steps in order.

    Holding comes first, since the ranks that have nothing to hold then wait the least.
    """
    places = [0] * len(ranks)
    turns = []
    while unfinished := [rank for rank, place in enumerate(places) if place < len(ranks[rank])]:
        holding = [rank for rank in unfinished if ranks[rank][places[rank]] is Action.HOLD]
        turns.append(Action.HOLD if holding else Action.RUN)
        for rank in holding or unfinished:
            places[rank] += 1
    return turns


def with_dummies(steps: Sequence[Step], turns: Sequence[Action]) -> list[Step]:
    """A rank's steps, with a dummy in each of the turns that is not its own."""
    filled = []
    taken = 0
    for turn in turns:
        is_left = taken < len(steps)
        if is_left and (steps[taken].action is Action.HOLD) == (turn is Action.HOLD):
            filled.append(steps[taken])
            taken += 1
        else:
            filled.append(Step(turn, Piece.empty()))
    return filled


def _cheapest(
    share: Piece, whole: list[Step], packing: Packing, room: int, training: bool
) -> list[Step]:
    whole = [step for step in whole if not step.is_dummy]
    if packing.layout == "bshd":
        return whole
    spec = packing.spec
    ways = []
    if all(packing.rows(step.piece) <= room for step in whole):
        ways.append(whole)
    enough = room if packing.cost.enough is None else min(room, packing.cost.enough * spec.cp)
    largest_tree = max(map(packing.rows, share.trees()), default=0)
    if largest_tree > enough and not packing.pipelined and not packing.lockstep:
        ways.append(kept_steps(share, spec, room, enough))
    if largest_tree > room:
        ways.append(held_steps(share, spec, room))
    if not ways or (packing.cost.taxes_sharing and share.common.any()):
        ways.append(held_steps(share.unshared(), spec, room))

    if not training:
        ways = [forward_only(steps, same_count=False) for steps in ways]
    if packing.cost.taxes_sharing:
        ways = [[_plain_if_cheaper(step, packing, room) for step in steps] for steps in ways]
    return min(ways, key=packing.price) if len(ways) > 1 else ways[0]


def _plain_if_cheaper(step: Step, packing: Packing, room: int) -> Step:
    """A micro-batch shares only if it gains as a whole."""
    plain = step._replace(piece=step.piece.unshared())
    if step.action is not Action.RUN or step.depth > 0 or packing.rows(plain.piece) > room:
        return step
    return plain if packing.price([plain]) < packing.price([step]) else step


def _summarise(samples: list[Ints], steps: list[list[Step]], packing: Packing) -> Plan:
    ranks = []
    rows = []
    stored = 0
    for rank_samples, rank_steps in zip(samples, steps, strict=True):
        pieces = [step.piece for step in rank_steps if not step.action.resumes]
        ranks.append([rank_samples[piece.samples].tolist() for piece in pieces])
        rows.append([packing.rows(piece) for piece in pieces])
        stored += sum(int(piece.own.sum()) for piece in pieces)
    return Plan(ranks, rows, stored, costs=[packing.price(rank) for rank in steps])
