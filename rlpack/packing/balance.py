"""The partition problems of the planner, on plain numbers."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable
from itertools import combinations, product
from typing import Any

import numpy as np

from rlpack.packing.arrays import Floats, Ints

CLOSE_ENOUGH = 1.002
"""Parts count as balanced once the heaviest is within this ratio of the mean."""
TIGHT_ENOUGH = 1.01
"""Bins count as tight once their padded size is within this ratio of their contents."""
MAX_MISS = 0.99
"""How far an exchange may be from the ideal one, in half gaps. At 1 it would gain nothing."""

# Bounds on the searches, which keep planning quick for any number of items and parts.
EXCHANGES_PER_PART = 8
MAX_EXCHANGES = 1024
MAX_PARTNERS = 16
MAX_ITEMS_FOR_PAIRS = 32
MAX_ITEMS_TO_TRADE = 12

NO_ITEM = -1

Bin = list[tuple[int, Any]]
"""(size, item) pairs."""


def balance(costs: Floats, parts: int) -> Ints:
    """Give each item a part so that the heaviest part is light: largest first, then exchanges.

    Args:
        costs: [items].
        parts: The number of parts.

    Returns:
        [items]: the part of each.
    """
    if parts == 1:
        return np.zeros(len(costs), np.int64)
    part_of = _largest_first(costs, parts)
    for _ in range(min(EXCHANGES_PER_PART * parts, MAX_EXCHANGES)):
        improved = _exchange(costs, part_of, parts)
        if not improved:
            break
    return part_of


def _largest_first(costs: Floats, parts: int) -> Ints:
    """Give each item in turn to the lightest part, or in a tie to the one with fewest items."""
    order = np.argsort(-costs, kind="stable")
    heap = [(0.0, 0, part) for part in range(parts)]
    chosen = []
    for cost in costs[order].tolist():
        load, count, part = heap[0]
        heapq.heapreplace(heap, (load + cost, count + 1, part))
        chosen.append(part)
    part_of = np.zeros(len(costs), np.int64)
    part_of[order] = chosen
    return part_of


def _exchange(costs: Floats, part_of: Ints, parts: int) -> bool:
    """Lighten the heaviest part by swapping up to two of its items for up to two of another's.

    Returns:
        Whether `part_of` was changed.
    """
    loads = np.bincount(part_of, weights=costs, minlength=parts)
    heavy = int(loads.argmax())
    # Some part has to hold the largest item, so none can do better than that.
    good_load = max(CLOSE_ENOUGH * loads.mean(), costs.max(initial=0))
    if loads[heavy] <= good_load:
        return False

    gives, give_costs = _small_subsets(costs, np.flatnonzero(part_of == heavy))
    lightest_first = np.argsort(loads, kind="stable")
    for light in lightest_first[: min(parts - 1, MAX_PARTNERS)]:
        takes, take_costs = _small_subsets(costs, np.flatnonzero(part_of == light))
        # The two parts end up equal if what comes back is half the gap lighter than what goes.
        half_gap = (loads[heavy] - loads[light]) / 2
        ideal = give_costs - half_gap
        above = take_costs.searchsorted(ideal)
        nearest = (above[:, None] - [0, 1]).clip(0, len(takes) - 1)  # [gives, 2]: one each side
        miss = np.abs(take_costs[nearest] - ideal[:, None])
        give, side = np.unravel_index(miss.argmin(), miss.shape)
        if miss[give, side] < MAX_MISS * half_gap:
            given = gives[give]
            taken = takes[nearest[give, side]]
            part_of[given[given != NO_ITEM]] = light
            part_of[taken[taken != NO_ITEM]] = heavy
            return True
    return False


def _small_subsets(costs: Floats, items: Ints) -> tuple[Ints, Floats]:
    """The subsets of no item, of one and (among few items) of two, cheapest first.

    Returns:
        [subsets, 2] items, padded with NO_ITEM, and the cost of each subset.
    """
    padded = np.concatenate([[NO_ITEM, NO_ITEM], items])
    if len(items) <= MAX_ITEMS_FOR_PAIRS:
        pairs = np.stack(np.triu_indices(len(padded), 1), axis=1)
        subsets = padded[pairs]
    else:
        subsets = np.stack([padded, np.full_like(padded, NO_ITEM)], axis=1)
    totals = np.where(subsets != NO_ITEM, costs[subsets], 0).sum(1)
    order = np.argsort(totals, kind="stable")
    return subsets[order], totals[order]


def best_fit(sizes: Ints, capacity: int) -> list[list[int]]:
    """Put each item, largest first, in the fullest bin that has room for it.

    Args:
        sizes: [items], none over the capacity.
        capacity: The size of a bin.

    Returns:
        The items in each bin.
    """
    bins: list[list[int]] = []
    # Bins are filed by their free room, so a search grows with the capacity and not with the bins.
    bins_by_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []  # that dictionary's keys, ascending
    order = np.argsort(-sizes, kind="stable")
    for item, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        tightest = bisect_left(rooms, size)
        if tightest < len(rooms):
            room = rooms[tightest]
            chosen = bins_by_room[room].pop()
            if not bins_by_room[room]:
                del bins_by_room[room]
                del rooms[tightest]
        else:
            room = capacity
            chosen = []
            bins.append(chosen)

        chosen.append(item)
        room -= size
        if room not in bins_by_room:
            bins_by_room[room] = []
            insort(rooms, room)
        bins_by_room[room].append(chosen)
    return bins


def tighten(bins: list[Bin], padded: Callable[[int], int], capacity: int) -> None:
    """Move or swap items between bins until little is padding, or no such step saves any.

    Args:
        bins: Changed in place.
        padded: The size that a bin takes for contents of a given size.
        capacity: The largest padded size of a bin.
    """
    contents = sum(_load(items) for items in bins)
    goal = max(TIGHT_ENOUGH * contents, padded(contents))
    while sum(padded(_load(items)) for items in bins) > goal:
        for first, second in combinations(bins, 2):
            trade = _best_trade(first, second, padded, capacity)
            if trade is not None:
                give, take = trade
                first[:] = [item for item in first if item not in give] + take
                second[:] = [item for item in second if item not in take] + give
                break
        else:  # no two bins have a trade left
            return


def _best_trade(
    first: Bin, second: Bin, padded: Callable[[int], int], capacity: int
) -> tuple[Bin, Bin] | None:
    """What `first` gives and takes in the trade that saves padding with the lowest peak, if any."""
    first_load = _load(first)
    second_load = _load(second)
    padded_before = padded(first_load) + padded(second_load)
    best = None
    best_peak = capacity + 1
    for give, take in product(_offers(first), _offers(second)):
        moved = _load(give) - _load(take)
        first_after = padded(first_load - moved)
        second_after = padded(second_load + moved)
        peak = max(first_after, second_after)
        if first_after + second_after < padded_before and peak < best_peak:
            best = (give, take)
            best_peak = peak
    return best


def _offers(items: Bin) -> list[Bin]:
    """What a bin may part with: nothing, or one of its first items."""
    return [[], *([item] for item in items[:MAX_ITEMS_TO_TRADE])]


def _load(items: Bin) -> int:
    return sum(size for size, _ in items)
