"""Cut trees into steps whose live rows fit a budget. `rlpack.packing.pieces` has the idea."""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from rlpack.packing.arrays import Ints, boundaries
from rlpack.packing.balance import best_fit
from rlpack.packing.pieces import Action, Piece, Step
from rlpack.packing.spec import Spec


class _Forest(NamedTuple):
    """Trees that are still to be cut."""

    trees: list[Piece]
    room: int
    """The padded rows that kept pieces leave free."""
    depth: int


def held_steps(forest: Piece, spec: Spec, room: int) -> list[Step]:
    """Steps that compute every row of `forest`, with at most `room` padded rows alive.

    No trunk keeps its graph.
    """
    return _steps(_Forest(forest.trees(), room, 0), partial(_hold, spec=spec))


def kept_steps(forest: Piece, spec: Spec, room: int, enough: int) -> list[Step]:
    """Likewise, but a trunk keeps its graph wherever that leaves room for what lies below it.

    That repeats no work, so a tree is also cut at its forks to come down to `enough` rows.
    """
    return _steps(_Forest(forest.trees(), room, 0), partial(_keep, spec=spec, enough=enough))


def _steps(forest: _Forest, expand: Callable[[_Forest], list[Step | _Forest]]) -> list[Step]:
    steps = []
    # A list in place of recursion, since a long sample is as deep as it has pieces.
    waiting: list[Step | _Forest] = [forest]
    while waiting:
        item = waiting.pop()
        if isinstance(item, Step):
            steps.append(item)
        else:
            waiting.extend(reversed(expand(item)))
    return steps


def _keep(forest: _Forest, spec: Spec, enough: int) -> list[Step | _Forest]:
    """One level: kept trunks around the forests below them, and the other trees as `_hold` has."""
    capacity = _capacity(spec, forest.room)
    modest = min(capacity, enough)
    items: list[Step | _Forest] = []
    others = []
    for tree in forest.trees:
        size = tree.used_rows(spec)
        kept = _Nodes(tree, spec).kept_trunk(forest.room, enough) if size > modest else None
        if kept is not None and kept.any():
            trunk, crown = tree.split(kept)
            room_left = forest.room - spec.total(trunk.used_rows(spec))
            items.append(Step(Action.KEEP, trunk, forest.depth))
            items.append(_Forest(crown.trees(), room_left, forest.depth + 1))
            items.append(Step(Action.RELEASE, trunk, forest.depth))
        elif modest < size <= capacity:
            items.append(Step(Action.RUN, tree, forest.depth))
        else:
            others.append(tree)
    return items + _hold(forest._replace(trees=others), spec, modest)


def _hold(forest: _Forest, spec: Spec, bin_rows: int | None = None) -> list[Step | _Forest]:
    """One level: bins if all trees fit, and otherwise held trunks around the forests below them."""
    capacity = _capacity(spec, forest.room)
    sizes = np.array([tree.used_rows(spec) for tree in forest.trees], np.int64)
    if (sizes <= capacity).all():
        bins = best_fit(sizes, bin_rows or capacity)
        pieces = [Piece.joined([forest.trees[tree] for tree in members]) for members in bins]
        return [Step(Action.RUN, piece, forest.depth) for piece in pieces]

    small = []
    trunks = []
    crowns = []
    for tree, size in zip(forest.trees, sizes, strict=True):
        if size <= capacity:
            small.append(tree)
        else:
            trunk, crown = tree.split(_Nodes(tree, spec).held_trunk(capacity))
            trunks.append(trunk)
            crowns.append(crown)

    items: list[Step | _Forest] = []
    # Several trunks are held as one piece, so that their branches can fill bins together.
    trunk_sizes = np.array([trunk.used_rows(spec) for trunk in trunks], np.int64)
    for members in best_fit(trunk_sizes, capacity):
        held = Piece.joined([trunks[member] for member in members])
        below = [tree for member in members for tree in crowns[member].trees()]
        items.append(Step(Action.HOLD, held, forest.depth))
        items.append(_Forest(below + small, forest.room, forest.depth + 1))
        items.append(Step(Action.RERUN, held, forest.depth))
        small = []
    return items


def _capacity(spec: Spec, room: int) -> int:
    """The most rows of slots that pad to at most `room`. -1 if not even a dummy does."""
    return bisect_right(range(room + 1), room, key=spec.total) - 1


class _Nodes:
    """One tree, as the stretches of rows between its forks.

    Attributes:
        members: For each node, the sample whose slot holds it.
        lengths: Its rows.
        below: The rows below its last one, with the padding of later slots.
    """

    def __init__(self, tree: Piece, spec: Spec) -> None:
        self.tree = tree
        self.spec = spec
        slot_edges = boundaries(spec.slots(tree.own)).tolist()
        ends = tree.lengths.tolist()
        nodes = []
        # The path to the latest sample, as (sample, first position, end) in each slot on it.
        path: list[tuple[int, int, int]] = []
        for member, fork in enumerate([*tree.common.tolist(), 0]):
            # All of the path past the fork has now seen its last descendant.
            while path and path[-1][2] > fork:
                owner, start, end = path.pop()
                later_slots = slot_edges[member] - slot_edges[owner + 1]
                nodes.append((owner, end - max(start, fork), ends[owner] - end + later_slots))
                if start < fork:
                    path.append((owner, start, fork))
            if member < len(ends) and ends[member] > fork:
                path.append((member, fork, ends[member]))
        self.members, self.lengths, self.below = np.array(nodes, np.int64).T

    def held_trunk(self, capacity: int) -> Ints:
        """Each sample's rows in the least trunk under which all fits, or in its first piece."""
        over = np.clip(self.lengths + self.below - capacity, 0, self.lengths)
        rows = self._by_sample(over)
        # Depth first, so a leading part of the trunk still has all rows above its own.
        room_left = capacity - boundaries(self.spec.slots(rows))[:-1]
        return np.clip(room_left, 0, rows)

    def kept_trunk(self, room: int, enough: int) -> Ints | None:
        """Each sample's rows in a trunk of whole nodes that leaves room for all below it.

        It also has each fork whose subtree has more than `enough` rows.
        """
        subtree_rows = self.lengths + self.below
        is_large_fork = (self.below > 0) & (subtree_rows > enough)
        trunk_rows = 0
        while (capacity := _capacity(self.spec, room - trunk_rows)) > 0:
            rows = self._by_sample(self.lengths * (is_large_fork | (subtree_rows > capacity)))
            needed = self.spec.total(int(self.spec.slots(rows).sum()))
            if needed == trunk_rows:
                return rows
            # A larger trunk leaves less room, which may draw more nodes into it.
            trunk_rows = needed
        return None

    def _by_sample(self, rows: Ints) -> Ints:
        return np.bincount(self.members, rows, len(self.tree.samples)).astype(np.int64)
