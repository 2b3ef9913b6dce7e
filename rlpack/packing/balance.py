"""The partition problems of the planner, on plain numbers."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable
from itertools import combinations, product
from typing import Any

import numpy as np
import numpy.typing as npt

from rlpack.packing.arrays import Ints

Floats = npt.NDArray[np.float64]
CLOSE_ENOUGH = 1.002


def balance(costs: Floats, parts: int) -> Ints:
    """Give each item a part so that the heaviest part is light: largest first, then exchanges."""
    part = np.zeros(len(costs), np.int64)
    if parts == 1:
        return part
    order = np.argsort(-costs, kind="stable")
    heap, chosen = [(0.0, 0, p) for p in range(parts)], []
    for cost in costs[order].tolist():
        load, count, p = heap[0]
        heapq.heapreplace(heap, (load + cost, count + 1, p))
        chosen.append(p)
    part[order] = chosen
    for _ in range(min(8 * parts, 1024)):
        if not _exchange(costs, part, parts):
            break
    return part


def _exchange(costs: Floats, part: Ints, parts: int) -> bool:
    """Lighten the heaviest part by swapping up to two of its items for up to two of another's."""
    loads = np.bincount(part, costs, parts)
    heavy = int(loads.argmax())
    if loads[heavy] <= max(CLOSE_ENOUGH * loads.mean(), costs.max(initial=0)):
        return False
    give, give_cost = _small_subsets(costs, np.flatnonzero(part == heavy))
    for light in np.argsort(loads, kind="stable")[: min(parts - 1, 16)]:
        take, take_cost = _small_subsets(costs, np.flatnonzero(part == light))
        half_gap = (loads[heavy] - loads[light]) / 2
        ideal = give_cost - half_gap
        near = (take_cost.searchsorted(ideal)[:, None] - [0, 1]).clip(0, len(take) - 1)
        miss = np.abs(take_cost[near] - ideal[:, None])
        i, j = np.unravel_index(miss.argmin(), miss.shape)
        if miss[i, j] < 0.99 * half_gap:
            for items, target in ((give[i], light), (take[near[i, j]], heavy)):
                part[items[items >= 0]] = target
            return True
    return False


def _small_subsets(costs: Floats, items: Ints) -> tuple[Ints, Floats]:
    """Subsets of none, one and (among few items) two, as pairs padded with -1, cheapest first."""
    padded = np.concatenate([[-1, -1], items])
    if len(items) <= 32:
        subsets = padded[np.stack(np.triu_indices(len(padded), 1), axis=1)]
    else:
        subsets = np.stack([padded, np.full_like(padded, -1)], axis=1)
    total = np.where(subsets >= 0, costs[subsets], 0).sum(1)
    order = np.argsort(total, kind="stable")
    return subsets[order], total[order]


def best_fit(sizes: Ints, capacity: int) -> list[list[int]]:
    """Best-fit-decreasing bins. They are filed by free space, so the search is bounded by the capacity."""
    bins: list[list[int]] = []
    with_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []
    order = np.argsort(-sizes, kind="stable")
    for item, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        at = bisect_left(rooms, size)
        if at == len(rooms):
            room = capacity
            bins.append(chosen := [])
        else:
            room = rooms[at]
            chosen = with_room[room].pop()
            if not with_room[room]:
                del with_room[room], rooms[at]
        chosen.append(item)
        if (room := room - size) not in with_room:
            with_room[room] = []
            insort(rooms, room)
        with_room[room].append(chosen)
    return bins


def tighten(bins: list[list[tuple[int, Any]]], padded: Callable[[int], int], capacity: int) -> None:
    """Move or swap (size, item) pairs between bins until under 1% is padding, or no such step saves any."""

    def improve(a: list[tuple[int, Any]], b: list[tuple[int, Any]]) -> bool:
        load_a, load_b = (sum(size for size, _ in items) for items in (a, b))
        before, steps = padded(load_a) + padded(load_b), []
        for give, take in product(*([[], *([item] for item in items[:12])] for items in (a, b))):
            moved = sum(size for size, _ in give) - sum(size for size, _ in take)
            after = padded(load_a - moved), padded(load_b + moved)
            if sum(after) < before and max(after) <= capacity:
                steps.append((max(after), give, take))
        if steps:
            _, give, take = min(steps, key=lambda step: step[0])
            a[:], b[:] = (
                [x for x in a if x not in give] + take,
                [x for x in b if x not in take] + give,
            )
        return bool(steps)

    total = sum(size for items in bins for size, _ in items)
    while sum(padded(sum(size for size, _ in items)) for items in bins) > max(
        1.01 * total, padded(total)
    ):
        if not any(improve(a, b) for a, b in combinations(bins, 2)):
            return
