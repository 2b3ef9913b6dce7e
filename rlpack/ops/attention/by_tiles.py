"""Windows, soft caps, sinks and narrow values on a GPU: flash attention, written in Triton.

It visits only the tiles in which a query sees a key. Shared prefixes, waiting pieces, windows and
context parallelism differ only in their tiles, so all run in the same three kernels.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rlpack.ops.attention import tile_kernels
from rlpack.ops.attention.kernel import Operands, Softmax, cut_like, padded_to, upload_int32
from rlpack.ops.attention.tiles import Spans, seen_tiles
from rlpack.ops.runs import Runs

NARROWEST_HEAD = 16
"""Triton has no matrix product over fewer columns. Rows of this many also suit a bulk copy."""
LARGEST_TILE = 128
HOPPER_SHARED_BYTES = 227 * 1024


class Tiling(NamedTuple):
    """A program holds a strip of `own` rows, and walks the other side `step` rows at a time."""

    own: int
    step: int
    warps: int
    stages: int


class Tilings(NamedTuple):
    """One for each kernel."""

    out: Tiling
    d_query: Tiling
    d_key: Tiling


TILINGS = {
    256: Tilings(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3)),
    512: Tilings(Tiling(128, 64, 8, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 8, 2)),
    1024: Tilings(Tiling(32, 32, 4, 1), Tiling(32, 16, 4, 1), Tiling(32, 16, 4, 1)),
    2048: Tilings(Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1)),
}
"""By the most bytes in one row of a head. Chosen to fit in shared memory, and not tuned."""


def can_run(operands: Operands) -> bool:
    """Whether there is a kernel for this dtype and these widths."""
    return operands.query.dtype != torch.float64 and _tilings(operands) is not None


def forward(operands: Operands, runs: Runs, softmax: Softmax) -> tuple[Tensor, Tensor]:
    """See `Kernel`."""
    tilings = _tilings(operands)
    assert tilings is not None
    query, key, value = map(_aligned, operands)
    out = query.new_empty(*query.shape[:2], value.shape[-1])
    lse = _per_query(query)
    launch = _Launch(Operands(query, key, value), runs, softmax)
    launch(tile_kernels.attend, tilings.out, [query, out], [key, value], [lse])
    return out[..., : operands.value.shape[-1]].contiguous(), lse[:, : len(query)].T


def backward(
    operands: Operands, runs: Runs, softmax: Softmax, out: Tensor, lse: Tensor, d_out: Tensor
) -> Operands:
    """See `Kernel`."""
    tilings = _tilings(operands)
    assert tilings is not None
    query, key, value, out, d_out = map(_aligned, (*operands, out, d_out))
    d_query, d_key, d_value = (x.new_empty(x.shape) for x in (query, key, value))
    lse_by_head = _per_query(query)
    lse_by_head[:, : len(query)] = lse.T
    # The first kernel leaves each row's product of `out` and `d_out` here, for the second.
    vectors = [lse_by_head, _per_query(query)]

    launch = _Launch(Operands(query, key, value), runs, softmax)
    on_queries = [query, out, d_out, d_query]
    launch(tile_kernels.query_gradient, tilings.d_query, on_queries, [key, value], vectors)
    on_keys = [key, value, d_key, d_value]
    launch(tile_kernels.key_gradients, tilings.d_key, on_keys, [query, d_out], vectors)
    return cut_like(Operands(d_query, d_key, d_value), operands)


class _Launch(NamedTuple):
    """Calls a kernel with one program for each strip and head."""

    operands: Operands
    runs: Runs
    softmax: Softmax

    def __call__(
        self,
        kernel: Any,
        tiling: Tiling,
        own: list[Tensor],
        stepped: list[Tensor],
        vectors: list[Tensor],
    ) -> None:
        query, key, _ = self.operands
        owns_keys = kernel is tile_kernels.key_gradients
        spans = _spans(self.runs, tiling, owns_keys, query.device)
        strips = len(spans[0])
        heads = own[0].shape[1]
        kernel[(strips * heads,)](
            *(_descriptor(x, tiling.own) for x in own),
            *(_descriptor(x, tiling.step) for x in stepped),
            *vectors,
            vectors[0].stride(0),
            spans,
            _sight(self.runs, query.device),
            self.softmax.scale,
            HEADS=query.shape[1],
            GROUP=query.shape[1] // key.shape[1],
            CAP=self.softmax.cap,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )


def _tilings(operands: Operands) -> Tilings | None:
    query, _, value = operands
    row_bytes = triton.next_power_of_2(max(query.shape[-1], value.shape[-1])) * query.itemsize
    if query.dtype == torch.float32:
        row_bytes *= 2  # an exact product takes each operand in two parts
    # A GPU with less shared memory takes the smaller tiles of wider heads.
    room = _shared_bytes(query.device) / HOPPER_SHARED_BYTES
    fitting = (tilings for most, tilings in TILINGS.items() if max(row_bytes, 256) <= most * room)
    return next(fitting, None)


@functools.cache
def _shared_bytes(device: torch.device) -> int:
    properties: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack the field
    return properties.shared_memory_per_block_optin


def _aligned(x: Tensor) -> Tensor:
    """[rows, heads, width], laid out as a bulk copy needs it."""
    x = padded_to(triton.cdiv(x.shape[-1], NARROWEST_HEAD) * NARROWEST_HEAD, x)
    row_stride, head_stride, column_stride = x.stride()
    offsets = (x.storage_offset(), row_stride, head_stride)
    if column_stride == 1 and head_stride and not any(n % NARROWEST_HEAD for n in offsets):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _descriptor(x: Tensor, rows: int) -> TensorDescriptor:
    """Loads [rows, 1, width] at a time. What lies outside `x` reads as 0, and is not written."""
    return TensorDescriptor.from_tensor(x, [rows, 1, triton.next_power_of_2(x.shape[-1])])


def _per_query(query: Tensor) -> Tensor:
    """fp32 zeros [heads, rows in whole tiles]."""
    rows = triton.cdiv(len(query), LARGEST_TILE) * LARGEST_TILE
    return query.new_zeros(query.shape[1], rows, dtype=torch.float32)


def _spans(runs: Runs, tiling: Tiling, owns_keys: bool, device: torch.device) -> tuple[Tensor, ...]:
    name = ("spans", tiling.own, tiling.step, owns_keys)
    if name not in runs.kernel_state:
        if owns_keys:
            seen = [tiles.T for tiles in seen_tiles(runs, tiling.step, tiling.own)]
        else:
            seen = list(seen_tiles(runs, tiling.own, tiling.step))
        runs.kernel_state[name] = tuple(upload_int32(array, device) for array in Spans.of(*seen))
    return runs.kernel_state[name]


def _sight(runs: Runs, device: torch.device) -> tuple[Tensor, ...]:
    """What a masked tile is masked by: `reader_places`, and then the window if there is one."""
    if "sight" not in runs.kernel_state:
        arrays = (*runs.reader_places, *(runs.window or ()))
        in_whole_tiles = (np.pad(array, (0, -len(array) % LARGEST_TILE)) for array in arrays)
        runs.kernel_state["sight"] = tuple(upload_int32(array, device) for array in in_whole_tiles)
    return runs.kernel_state["sight"]
