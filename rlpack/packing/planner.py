"""Lay a mini-batch out over data-parallel ranks and micro-batches, with no collective.

Invariants:
1. Every sample is in exactly one micro-batch.
2. No micro-batch has more than `max_tokens` padded rows on a context-parallel rank.
3. All ranks have the same number of micro-batches: at least one, and a multiple of `multiple_of`.
   An empty micro-batch is a dummy, which packs to one block of padding.
4. The same arguments give the same plan.

Samples are handled by their place in the prefix tree's order, in which relatives are neighbours.
"""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

import numpy as np
import numpy.typing as npt
from torch import Tensor

from rlpack.packing.arrays import Ints, boundaries, check_positive
from rlpack.packing.balance import CLOSE_ENOUGH, Floats, balance, best_fit, tighten
from rlpack.packing.cost import Cost
from rlpack.packing.index_map import MAX_ROWS
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.ragged import Ragged
from rlpack.packing.spec import Spec, check_layout


@dataclass(frozen=True)
class Plan:
    ranks: list[list[list[int]]]
    """ranks[rank][micro_batch] lists sample indices."""
    rows: list[list[int]]
    """The padded rows of each micro-batch before the context-parallel cut, at most."""
    stored: int
    """The rows that hold a token, at most."""
    costs: list[float]
    """Each rank's work, in the units of Cost."""

    @property
    def padding(self) -> float:
        """The share of rows that hold no token."""
        return 1 - self.stored / sum(map(sum, self.rows))

    @property
    def imbalance(self) -> float:
        """The slowest rank's cost over the mean."""
        return max(self.costs) * len(self.costs) / sum(self.costs) if any(self.costs) else 1.0

    def restore(self, results: Tensor) -> Tensor:
        """Put per-sample results, concatenated rank by rank and micro-batch by micro-batch, in sample order."""
        order = np.fromiter(chain.from_iterable(chain.from_iterable(self.ranks)), np.int64)
        if len(results) != len(order):
            raise ValueError(f"the plan has {len(order)} samples, but got {len(results)} results")
        return results[order.argsort().tolist()]


def prefix_tree(
    input_ids: Tensor, attention_mask: Tensor | None = None, cost: Cost = Cost()
) -> PrefixTree:
    """The shared prefixes of a batch. Give it to `plan` in place of the lengths."""
    ragged = Ragged.of(input_ids, attention_mask)
    return PrefixTree.of(ragged.ids(input_ids), ragged.lengths, cost)


def plan(
    lengths: Sequence[int] | npt.NDArray[np.integer] | Tensor | PrefixTree,
    spec: Spec = Spec(),
    max_tokens: int = 8192,
    dp: int = 1,
    layout: str = "thd",
    *,
    multiple_of: int = 1,
    cost: Cost = Cost(),
) -> Plan:
    """Balance the samples over `dp` ranks, then cut each rank's share into micro-batches.

    `multiple_of` is the micro-batch group of an interleaved pipeline. Given a PrefixTree, the
    plan counts stored tokens, so pack its micro-batches with `share_prefix` and the tree's cost.
    """
    check_layout(layout)
    check_positive(max_tokens=max_tokens, dp=dp, multiple_of=multiple_of)
    tree = (
        lengths if isinstance(lengths, PrefixTree) else PrefixTree.unshared(_read_lengths(lengths))
    )
    if layout == "bshd":
        tree = PrefixTree.unshared(tree.lengths)
    planner = _Planner(tree, spec, min(max_tokens * spec.cp, MAX_ROWS), layout, cost)
    planner.check_fit(max_tokens)
    shares = planner.shares(dp)
    ranks = [planner.micro_batches(share) for share in shares]
    count = -(-max(1, *map(len, ranks)) // multiple_of) * multiple_of
    return planner.summarise(
        [planner.level(share, ranks[i], count) for i, share in enumerate(shares)]
    )


def _read_lengths(lengths: Sequence[int] | npt.NDArray[np.integer] | Tensor) -> Ints:
    array = np.asarray(lengths.cpu() if isinstance(lengths, Tensor) else lengths)
    if array.ndim != 1 or (
        array.size and (array.dtype.kind not in "iuf" or array.min() < 0 or (array % 1).any())
    ):
        raise ValueError(f"lengths must be a flat list of non-negative integers, got {array}")
    return array.astype(np.int64)


def _cuts(count: int, end_from: Callable[[int], int], start: int = 0) -> list[int]:
    """Cut start..count into consecutive ranges, each as long as `end_from` allows."""
    cuts = [start]
    while cuts[-1] < count:
        cuts.append(end_from(cuts[-1]))
    return cuts


class _Planner:
    def __init__(self, tree: PrefixTree, spec: Spec, limit: int, layout: str, cost: Cost) -> None:
        self.spec, self.limit, self.layout, self.cost = spec, limit, layout, cost
        self.order, self.common, self.lengths = tree.order, tree.common, tree.lengths[tree.order]

    def check_fit(self, max_tokens: int) -> None:
        """Refuse the longest sample if it does not fit alone, in which case it fits in no company either."""
        longest = [int(self.lengths.argmax())] if len(self.lengths) else []
        if (rows := self.rows(longest)) > self.limit:
            what = (
                f"sample {self.order[longest[0]]} of length {self.lengths.max()}"
                if longest
                else "a dummy"
            )
            need = rows // self.spec.cp
            raise ValueError(
                f"{what} occupies {need} rows, over max_tokens={max_tokens}; max_tokens={need} would fit"
            )

    def shared(self, samples: Ints | list[int]) -> Ints:
        """What each of these ascending samples shares with the one before it."""
        samples = np.asarray(samples, np.int64)
        follows = np.diff(samples, prepend=-2) == 1
        return self.common[samples] * follows

    def rows(self, batch: list[int]) -> int:
        if self.layout == "thd":
            return self.spec.total(
                int(self.spec.slots(self.lengths[batch] - self.shared(batch)).sum())
            )
        count = max(len(batch), 1)
        return count * self.spec.width(int(self.lengths[batch].max(initial=0)), count)

    def shares(self, dp: int) -> list[Ints]:
        """Each rank's samples: whole trees if they balance, else the best of finer cuts."""
        added = self.cost(self.lengths) - self.cost(self.common)
        options = []
        for rank in self._assignments(added, dp):
            samples = np.argsort(rank, kind="stable")
            shares = np.split(samples, boundaries(np.bincount(rank, minlength=dp))[1:-1])
            slowest = max(
                (self.cost(self.lengths[s]) - self.cost(self.shared(s))).sum() for s in shares
            )
            options.append((slowest, shares))
            if slowest <= CLOSE_ENOUGH * added.sum() / dp:
                break
        return min(options, key=lambda option: option[0])[1]

    def _assignments(self, added: Floats, dp: int) -> list[Ints]:
        family = np.cumsum(self.common == 0) - 1
        by_family = balance(np.bincount(family, added).astype(float), dp)[family]
        if dp == 1 or not self.common.any():
            return [by_family]
        # Consecutive ranges under the lowest possible ceiling. Each pays again for its first prefix.
        total, again = np.append(0, added.cumsum()), self.cost(self.common)

        def cut(ceiling: float) -> list[int]:
            return _cuts(
                len(added),
                lambda i: max(i + 1, int(total.searchsorted(total[i] + ceiling - again[i])) - 1),
            )

        low, high = total[-1] / dp, total[-1] + 1
        while high > 1.0005 * low:
            middle = (low + high) / 2
            low, high = (low, middle) if len(cut(middle)) <= dp + 1 else (middle, high)
        sizes = np.diff(cut(high))
        return [by_family, np.arange(len(sizes)).repeat(sizes)]

    def micro_batches(self, samples: Ints) -> list[list[int]]:
        if self.layout == "bshd":
            return self._bshd(samples)
        full = self._thd(samples, self.limit)
        if self.cost.enough is None or not full:
            return full
        modest = max(self.cost.enough * self.spec.cp, self._least_limit(samples))
        if modest >= self.limit:
            return full
        smaller = self._thd(samples, modest)
        return smaller if sum(map(self.rows, smaller)) <= 1.02 * sum(map(self.rows, full)) else full

    def _least_limit(self, samples: Ints) -> int:
        return self.rows([int(samples[self.lengths[samples].argmax()])] if len(samples) else [])

    def level(self, samples: Ints, batches: list[list[int]], count: int) -> list[list[int]]:
        """Exactly `count` micro-batches. Best fit serves many; a few are worth another look."""
        batches = self._split(batches, count)
        return (
            self._tightened(self._evened(samples, batches))
            if self.layout == "thd" and 1 < count <= 8
            else batches
        )

    def _evened(self, samples: Ints, batches: list[list[int]]) -> list[list[int]]:
        """Of about one size, for a lower peak, if that adds no rows."""
        count, rows = len(batches), [self.rows(batch) for batch in batches]
        least = max(sum(rows) / count, self._least_limit(samples))
        for limit in sorted(
            {self.spec.total(int(least * slack)) for slack in (1, 1.03, 1.06, 1.12)}
        ):
            if limit >= max(rows):
                break
            even = self._split(self._thd(samples, limit), count)
            if len(even) == count and sum(map(self.rows, even)) <= 1.005 * sum(rows):
                return even
        return batches

    def _tightened(self, batches: list[list[int]]) -> list[list[int]]:
        """With trees traded between them, so that their ends need less padding."""
        bins: list[list[tuple[int, list[int]]]] = []
        for batch in batches:
            common = self.shared(batch)
            total = boundaries(self.spec.slots(self.lengths[batch] - common)).tolist()
            edges = [*np.flatnonzero(common == 0).tolist(), len(batch)]
            bins.append(
                [(total[end] - total[start], batch[start:end]) for start, end in pairwise(edges)]
            )
        peak = max(map(self.rows, batches)) if self.cost.enough else self.limit
        tighten(bins, self.spec.total, peak)
        return [sorted(sample for _, tree in trees for sample in tree) for trees in bins]

    def _thd(self, samples: Ints, limit: int) -> list[list[int]]:
        """Keep trees whole, cut those over the budget at a weak link, and bin the pieces."""
        capacity = bisect_right(range(limit + 1), limit, key=self.spec.total) - 1
        lengths, common = self.lengths[samples], self.shared(samples)
        total = boundaries(self.spec.slots(lengths - common))
        alone = self.spec.slots(lengths)

        def size(starts: Ints, ends: Ints) -> Ints:
            return alone[starts] + total[ends] - total[starts + 1]

        def cut_tree(start: int, stop: int) -> list[int]:
            def end_from(i: int) -> int:
                end = int(total.searchsorted(total[i + 1] + capacity - alone[i], "right")) - 1
                if end >= stop:
                    return stop
                # A cut stores its prefix again, and an early one leaves room that may go unused.
                return end - int(
                    (common[end:i:-1] + 0.05 * (total[end] - total[end:i:-1])).argmin()
                )

            return _cuts(stop, end_from, start)

        edges = np.append(np.flatnonzero(common == 0), len(samples))
        oversize = np.flatnonzero(size(edges[:-1], edges[1:]) > capacity)
        if len(oversize):
            edges = np.unique(
                np.concatenate([edges, *(cut_tree(edges[i], edges[i + 1]) for i in oversize)])
            )
        members = samples.tolist()
        pieces = [members[start:end] for start, end in pairwise(edges.tolist())]
        bins = best_fit(size(edges[:-1], edges[1:]), capacity)
        return [[sample for piece in sorted(chosen) for sample in pieces[piece]] for chosen in bins]

    def _bshd(self, samples: Ints) -> list[list[int]]:
        """Longest first, take the row count whose aligned width wastes least."""
        samples = samples[np.argsort(-self.lengths[samples], kind="stable")]
        lengths, members = self.lengths[samples].tolist(), samples.tolist()
        total, launch = [0, *accumulate(lengths)], min(self.limit, sum(lengths)) / 8 + 1

        def end_from(i: int) -> int:
            best, longest = (-1.0, 0), lengths[i]
            for count in range(1, min(len(lengths) - i, self.limit // max(longest, 1)) + 1):
                if (rows := count * self.spec.width(longest, count)) <= self.limit:
                    best = max(best, ((total[i + count] - total[i]) / (rows + launch), count))
                if count > 2 * best[1] + 64:
                    break
            return i + best[1]

        return [members[start:end] for start, end in pairwise(_cuts(len(members), end_from))]

    def _split(self, batches: list[list[int]], count: int) -> list[list[int]]:
        """Reach `count` micro-batches by halving the fullest ones, and with dummies once none will split."""
        heap, done = [(-len(batch), batch) for batch in batches], list[list[int]]()
        heapq.heapify(heap)
        while heap and len(heap) + len(done) < count:
            _, batch = heapq.heappop(heap)
            if halves := self._halves(batch):
                for half in halves:
                    heapq.heappush(heap, (-len(half), half))
            else:
                done.append(batch)
        done += sorted(batch for _, batch in heap)
        return done + [[] for _ in range(count - len(done))]

    def _halves(self, batch: list[int]) -> tuple[list[int], list[int]] | None:
        """Cut at the weakest link, near the middle. In BSHD fewer rows can need more room."""
        for at in np.lexsort(
            (np.abs(np.arange(len(batch)) - len(batch) / 2), self.shared(batch))
        ).tolist():
            if at and max(self.rows(batch[:at]), self.rows(batch[at:])) <= self.limit:
                return batch[:at], batch[at:]
        return None

    def summarise(self, ranks: list[list[list[int]]]) -> Plan:
        batches = list(chain.from_iterable(ranks))
        counts = np.array([len(batch) for batch in batches])
        batch = np.arange(len(batches)).repeat(counts)
        samples = np.fromiter(chain.from_iterable(batches), np.int64)
        lengths, common = (
            self.lengths[samples],
            self.shared(samples) * (np.diff(batch, prepend=-1) == 0),
        )
        if self.layout == "thd":
            used = np.bincount(batch, self.spec.slots(lengths - common), len(batches))
            rows = [self.spec.total(int(size)) for size in used.tolist()]
        else:
            longest = np.zeros_like(counts)
            np.maximum.at(longest, batch, lengths)
            rows = [
                n * self.spec.width(size, n)
                for size, n in zip(longest.tolist(), counts.clip(1).tolist(), strict=True)
            ]
        costs = np.bincount(
            batch // len(ranks[0]), self.cost(lengths) - self.cost(common), len(ranks)
        )
        order = self.order.tolist()
        return Plan(
            ranks=[[[order[i] for i in members] for members in rank] for rank in ranks],
            rows=np.reshape(rows, (len(ranks), -1)).tolist(),
            stored=int((lengths - common).sum()),
            costs=costs.tolist(),
        )
