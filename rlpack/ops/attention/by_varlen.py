"""Plain softmax attention on a GPU, in half precision, by torch's varlen flash attention.

Where rows are shared, each stretch of queries gets a copy of all the keys that it sees, with its
own last: flash attention aligns its causal mask with the last key.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from rlpack.ops.attention.kernel import upload_int32
from rlpack.ops.remaking import remade_for_backward, saved_for_backward
from rlpack.ops.runs import Runs
from rlpack.packing.arrays import boundaries, upload

HEAD_WIDTHS = range(8, 257, 8)

CAUSAL_WINDOW = (-1, 0)
"""Any number of keys to the left, and none to the right."""

MOST_KEY_COPIES = 8
"""On average, for each key. Past this, copying them costs more than flex_attention loses."""


def can_run(query: Tensor, runs: Runs) -> bool:
    """Whether flash attention takes these heads, and the copies of keys would be few."""
    suits_flash = query.itemsize == 2 and query.shape[-1] in HEAD_WIDTHS
    # Context-parallel ranks gather keys in the backward pass, so all must take the same kernel.
    return suits_flash and runs.cp == 1 and _sequences(runs, query.device) is not None


def attend(query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float) -> Tensor:
    """See `attention`. Only where `can_run` says so."""
    sequences = _sequences(runs, query.device)
    assert sequences is not None
    heads = query.shape[1]
    if sequences.keys is None:
        return _flash(query, _for_heads(key, heads), _for_heads(value, heads), sequences, scale)
    # The copies are made again for the backward pass, so that they never wait in memory.
    copied_key, copy_key_again = _copied(key, sequences.keys, heads)
    copied_value, copy_value_again = _copied(value, sequences.keys, heads)
    with remade_for_backward((copied_key, copy_key_again), (copied_value, copy_value_again)):
        return _flash(query, copied_key, copied_value, sequences, scale)


class _Sequences(NamedTuple):
    """Runs as the sequences of varlen attention."""

    query_bounds: Tensor
    key_bounds: Tensor
    longest_query: int
    longest_key: int
    keys: Tensor | None
    """The key row to copy to each place. None if they lie right as they are."""


def _sequences(runs: Runs, device: torch.device) -> _Sequences | None:
    """None if the keys would be copied too often."""
    if "sequences" not in runs.kernel_state:
        runs.kernel_state["sequences"] = _find_sequences(runs, device)
    return runs.kernel_state["sequences"]


def _find_sequences(runs: Runs, device: torch.device) -> _Sequences | None:
    has_a_query_for_each_key = len(runs.queries) == len(runs.reader_places[0])
    if has_a_query_for_each_key and all(run.causal for run in runs.runs):
        bounds = upload_int32(runs.bounds, device)
        longest = int(np.diff(runs.bounds).max())
        return _Sequences(bounds, bounds, longest, longest, None)

    stretches = runs.stretches()
    query_starts = [start for start, *_ in stretches]
    seen: list[list[slice]] = [[] for _ in stretches]
    for run in runs.runs:
        if not run.causal:  # such a run covers whole stretches
            first = bisect_left(query_starts, run.queries.start)
            for stretch in range(first, bisect_left(query_starts, run.queries.stop)):
                seen[stretch].append(run.keys)
    for spans, (_, size, row, _) in zip(seen, stretches, strict=True):
        spans.append(slice(row, row + size))

    key_counts = np.array([sum(span.stop - span.start for span in spans) for spans in seen])
    if key_counts.sum() > MOST_KEY_COPIES * len(runs.reader_places[0]):
        return None
    keys = [np.arange(span.start, span.stop) for spans in seen for span in spans]
    query_bounds = np.append(query_starts, len(runs.queries))
    return _Sequences(
        query_bounds=upload_int32(query_bounds, device),
        key_bounds=upload_int32(boundaries(key_counts), device),
        longest_query=int(np.diff(query_bounds).max()),
        longest_key=int(key_counts.max()),
        keys=upload(np.concatenate(keys), device),
    )


class _Copy(torch.autograd.Function):
    """`index_select`, with the gradients of a row's copies summed in fp32."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.index = index
        ctx.shape = rows.shape
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.index, gradient.float()), None


def _copied(rows: Tensor, index: Tensor, heads: int) -> tuple[Tensor, Callable[[], Tensor]]:
    get_rows = saved_for_backward(rows)
    copies = _for_heads(_Copy.apply(rows, index), heads)
    return copies, lambda: _for_heads(get_rows().index_select(0, index), heads)


def _varlen_groups_heads() -> bool:
    return torch.__version__ >= "2.13"


def _for_heads(rows: Tensor, heads: int) -> Tensor:
    """Keys or values as `varlen_attn` wants them for this many query heads."""
    if _varlen_groups_heads():
        return rows
    return rows.repeat_interleave(heads // rows.shape[1], 1)


def _flash(
    query: Tensor, key: Tensor, value: Tensor, sequences: _Sequences, scale: float
) -> Tensor:
    options: dict[str, Any] = {"scale": scale, "window_size": CAUSAL_WINDOW}
    if _varlen_groups_heads():
        options["enable_gqa"] = True
    query_bounds, key_bounds, longest_query, longest_key, _ = sequences
    out: Any = varlen_attn(
        query, key, value, query_bounds, key_bounds, longest_query, longest_key, **options
    )
    return out
