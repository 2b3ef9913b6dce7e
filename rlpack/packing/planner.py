"""Lay a mini-batch out over data-parallel ranks and micro-batches, with no collective.

Invariants:
1. Every sample is in exactly one micro-batch.
2. No micro-batch has more than `max_tokens` padded rows on a context-parallel rank.
3. All ranks have the same number of micro-batches: at least one, and a multiple of `multiple_of`.
   An empty micro-batch is a dummy, which packs to one block of padding.
4. The same arguments give the same plan.

Samples are handled by their place in the prefix tree's order, in which relatives are neighbours.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import numpy.typing as npt
from torch import Tensor

from rlpack.errors import InputError
from rlpack.packing.arrays import Ints, check_positive
from rlpack.packing.cost import Cost
from rlpack.packing.index_map import MAX_ROWS
from rlpack.packing.planning.cutting import cut
from rlpack.packing.planning.levelling import level
from rlpack.packing.planning.samples import Members, Samples
from rlpack.packing.planning.shares import divide
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.ragged import Ragged
from rlpack.packing.spec import Spec, check_layout, round_up


@dataclass(frozen=True)
class Plan:
    """Which samples each data-parallel rank runs in each of its micro-batches.

    `rows` and `stored` are upper bounds, since packing may find more to share than was planned.

    Attributes:
        ranks: `ranks[rank][micro_batch]` lists sample indices. An empty list is a dummy.
        rows: `rows[rank][micro_batch]` is its padded rows, before the context-parallel cut.
        stored: The rows that hold a token, over all ranks.
        costs: Each rank's work, in the units of `Cost`.
    """

    ranks: list[list[list[int]]]
    rows: list[list[int]]
    stored: int
    costs: list[float]

    @property
    def padding(self) -> float:
        """The share of rows that hold no token."""
        total_rows = sum(sum(rank_rows) for rank_rows in self.rows)
        return 1 - self.stored / total_rows

    @property
    def imbalance(self) -> float:
        """The slowest rank's cost over the mean."""
        if not any(self.costs):
            return 1.0
        return max(self.costs) * len(self.costs) / sum(self.costs)

    def restore(self, results: Tensor) -> Tensor:
        """Put per-sample results back in the order of the samples.

        Args:
            results: [B, ...], concatenated rank by rank and micro-batch by micro-batch.

        Returns:
            [B, ...], with the result of sample i at index i.

        Raises:
            InputError: There is not one result for each sample.
        """
        batches = chain.from_iterable(self.ranks)
        order = np.fromiter(chain.from_iterable(batches), np.int64)
        if len(results) != len(order):
            raise InputError(f"the plan has {len(order)} samples, but got {len(results)} results")
        return results[order.argsort().tolist()]


def prefix_tree(
    input_ids: Tensor, attention_mask: Tensor | None = None, cost: Cost = Cost()
) -> PrefixTree:
    """Find the prefixes that the samples of a batch share.

    Args:
        input_ids: [B, S] integers, or a jagged tensor of B samples.
        attention_mask: [B, S]: 1 on real tokens and 0 on padding. None if all tokens are real, as
            in a jagged tensor.
        cost: Decides which prefixes are long enough to be worth sharing.

    Returns:
        A tree to give to `plan` in place of the lengths.

    Raises:
        InputError: The ids are not integers of that shape, or the mask does not fit them.
    """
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

    Args:
        lengths: [B]: the tokens in each sample. Or the result of `prefix_tree`: a THD plan then
            counts stored tokens, so pack its micro-batches with `share_prefix` set to the cost
            that the tree was built with.
        spec: The alignment that the micro-batches will be packed to.
        max_tokens: The most padded rows of a micro-batch on one context-parallel rank.
        dp: The number of data-parallel ranks.
        layout: "thd" or "bshd".
        multiple_of: What the number of micro-batches on a rank must divide by: the micro-batch
            group of an interleaved pipeline.
        cost: The measure of work that the ranks are balanced by.

    Returns:
        A plan that gives every rank the same number of micro-batches. The same arguments give the
        same plan, so each rank can make it for itself.

    Raises:
        InputError: A sample does not fit `max_tokens` alone, a length is not a non-negative
            integer, a count is not a positive integer, or the layout is unknown.
    """
    check_layout(layout)
    check_positive(max_tokens=max_tokens, dp=dp, multiple_of=multiple_of)
    if isinstance(lengths, PrefixTree):
        tree = lengths
    else:
        tree = PrefixTree.unshared(_read_lengths(lengths))
    if layout == "bshd":  # each sample has a sequence of its own, so nothing is shared
        tree = PrefixTree.unshared(tree.lengths)
    limit = min(max_tokens * spec.cp, MAX_ROWS)
    samples = Samples(tree, spec, layout, limit, cost)
    _check_fit(samples, max_tokens)

    shares = divide(samples, dp)
    ranks = [cut(samples, share) for share in shares]
    most_batches = max(len(batches) for batches in ranks)
    count = round_up(max(most_batches, 1), multiple_of)
    levelled = [
        level(samples, share, batches, count) for share, batches in zip(shares, ranks, strict=True)
    ]
    return _summarise(samples, levelled)


def _read_lengths(lengths: Sequence[int] | npt.NDArray[np.integer] | Tensor) -> Ints:
    array = np.asarray(lengths.cpu() if isinstance(lengths, Tensor) else lengths)
    if array.ndim != 1 or not _holds_counts(array):
        raise InputError(f"lengths must be a flat list of non-negative integers, got {array}")
    return array.astype(np.int64)


def _holds_counts(array: np.ndarray) -> bool:
    """Whether all values are whole and not negative. The sum of a float mask is a count too."""
    if array.size == 0:
        return True
    is_numeric = array.dtype.kind in "iuf"
    return is_numeric and array.min() >= 0 and not (array % 1).any()


def _check_fit(samples: Samples, max_tokens: int) -> None:
    """Refuse the longest sample if it does not fit alone. It would fit in no company either."""
    count = len(samples.lengths)
    rows = samples.least_limit(np.arange(count))
    if rows <= samples.limit:
        return
    what = "a dummy"
    if count > 0:
        longest = samples.lengths.argmax()
        what = f"sample {samples.order[longest]} of length {samples.lengths[longest]}"
    needed = rows // samples.spec.cp
    raise InputError(
        f"{what} occupies {needed} rows, over max_tokens={max_tokens}; "
        f"max_tokens={needed} would fit"
    )


def _summarise(samples: Samples, ranks: list[list[Members]]) -> Plan:
    """Measure all micro-batches at once, and name their samples as the caller does."""
    batches = list(chain.from_iterable(ranks))
    counts = np.array([len(batch) for batch in batches])

    # One entry for each sample, in the plan's order.
    places = np.fromiter(chain.from_iterable(batches), np.int64)
    batch_of = np.arange(len(batches)).repeat(counts)
    rank_of = batch_of // len(ranks[0])
    lengths = samples.lengths[places]
    continues_batch = np.diff(batch_of, prepend=-1) == 0
    common = samples.shared(places) * continues_batch
    stored = lengths - common
    work = samples.cost(lengths) - samples.cost(common)

    if samples.layout == "thd":
        used = np.bincount(batch_of, weights=samples.spec.slots(stored), minlength=len(batches))
        rows = [samples.spec.total(int(size)) for size in used.tolist()]
    else:
        longest = np.zeros_like(counts)
        np.maximum.at(longest, batch_of, lengths)
        rows = list(map(samples.bshd_rows, longest.tolist(), counts.tolist()))

    order = samples.order.tolist()
    return Plan(
        ranks=[[[order[place] for place in batch] for batch in rank] for rank in ranks],
        rows=np.reshape(rows, (len(ranks), -1)).tolist(),
        stored=int(stored.sum()),
        costs=np.bincount(rank_of, weights=work, minlength=len(ranks)).tolist(),
    )
