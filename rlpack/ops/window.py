"""Attention over runs in which each query looks back only as far as a given position.

Query row q sees key row k if the runs say so, and k's position in its sample is at least
earliest[q]. That covers sliding windows and chunked attention, over shared prefixes too, where the
rows of one window need not be neighbours.

Queries go through torch's attention a block at a time, each over just the keys that it sees. The
backward pass computes each block again, so only one block's mask and scores exist at a time.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import get_device_states, set_device_states

from rlpack.ops.runs import Runs
from rlpack.packing.arrays import Ints, upload

# A small block wastes fewer masked scores. A large one launches fewer kernels.
CPU_BLOCK_ROWS = 256
GPU_BLOCK_ROWS = 1024


class Block(NamedTuple):
    """Consecutive query rows, and the key rows that at least one of them sees."""

    queries: slice
    keys: Tensor


@dataclass(frozen=True, eq=False)
class Window:
    """Which keys each query sees. One serves every layer that has the same window."""

    blocks: list[Block]
    first: Tensor
    reach: Tensor
    positions: Tensor
    earliest: Tensor

    @classmethod
    def of(cls, runs: Runs, positions: Ints, earliest: Ints, device: torch.device) -> "Window":
        """Narrow `runs` by position.

        Args:
            runs: Of a batch that lies whole on this rank.
            positions: [keys], each key's place in its sample.
            earliest: [rows], the first position that each row sees. At most its own.
            device: Where the attention will run.

        Returns:
            The window, ready for `window_attention`.
        """
        block_rows = CPU_BLOCK_ROWS if device.type == "cpu" else GPU_BLOCK_ROWS
        blocks = []
        first, reach = runs.readers
        for start in range(0, len(earliest), block_rows):
            queries = slice(start, min(start + block_rows, len(earliest)))
            keys = _keys_seen(queries, first, reach, positions, earliest)
            blocks.append(Block(queries, upload(keys, device)))
        arrays = (first, reach, positions, earliest)
        return cls(blocks, *(upload(array, device) for array in arrays))

    def mask(self, block: Block) -> Tensor:
        """[the block's queries, its keys]: True where a query sees a key."""
        rows = torch.arange(block.queries.start, block.queries.stop, device=block.keys.device)
        rows = rows[:, None]
        in_sample = (self.first[block.keys] <= rows) & (rows < self.reach[block.keys])
        in_window = self.positions[block.keys] >= self.earliest[block.queries, None]
        return in_sample & in_window


def window_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: Window,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attention within a window, on any device.

    Args:
        query: [rows, heads, d].
        key: [rows, kv_heads, d].
        value: [rows, kv_heads, d].
        window: Which keys each query sees.
        scale: Multiplies the scores. By default 1 / sqrt(d).
        dropout: The chance that an attention weight is dropped.

    Returns:
        [rows, heads, d], differentiable once.
    """
    return _WindowAttention.apply(query, key, value, window, scale, dropout)


def _keys_seen(queries: slice, first: Ints, reach: Ints, positions: Ints, earliest: Ints) -> Ints:
    keys = np.flatnonzero((first < queries.stop) & (reach > queries.start))
    last_reader = np.minimum(reach[keys], queries.stop) - 1
    furthest_back = np.minimum.accumulate(earliest[queries])
    return keys[positions[keys] >= furthest_back[last_reader - queries.start]]


def _attend(operands: list[Tensor], mask: Tensor, scale: float | None, dropout: float) -> Tensor:
    query, key, value = (x.transpose(0, 1)[None] for x in operands)
    # Given a mask, a GPU's fused kernel takes no grouped heads.
    group = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(group, 1)
    value = value.repeat_interleave(group, 1)
    with torch.autocast(query.device.type, enabled=False):
        out = scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)
    return out[0].transpose(0, 1)


def _operands(block: Block, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Leaves that need a gradient, so that both passes choose one kernel and drop alike."""
    operands = [query[block.queries], key[block.keys], value[block.keys]]
    if query.is_cpu and query.itemsize == 2:
        # A CPU compiles its half-precision kernel anew for each shape.
        operands = [x.float() for x in operands]
    return [x.detach().requires_grad_() for x in operands]


class _WindowAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: Window,
        scale: float | None,
        dropout: float,
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.window = window
        ctx.options = (scale, dropout)
        ctx.host_rng = torch.get_rng_state()
        ctx.device_rng = get_device_states(query)

        out = torch.empty_like(query)
        for block in window.blocks:
            operands = _operands(block, query, key, value)
            out[block.queries] = _attend(operands, window.mask(block), scale, dropout)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        d_query = torch.empty_like(query)
        # Many blocks add to the gradient of a shared key.
        precise = torch.promote_types(key.dtype, torch.float32)
        d_key = torch.zeros_like(key, dtype=precise)
        d_value = torch.zeros_like(value, dtype=precise)

        devices, states = ctx.device_rng
        with torch.random.fork_rng(devices, device_type=query.device.type):
            torch.set_rng_state(ctx.host_rng)
            set_device_states(devices, states, device_type=query.device.type)
            for block in ctx.window.blocks:
                operands = _operands(block, query, key, value)
                with torch.enable_grad():
                    out = _attend(operands, ctx.window.mask(block), *ctx.options)
                parts = torch.autograd.grad(out, operands, d_out[block.queries].to(out.dtype))
                d_query[block.queries] = parts[0]
                d_key.index_add_(0, block.keys, parts[1].to(precise))
                d_value.index_add_(0, block.keys, parts[2].to(precise))
        return d_query, d_key, d_value, None, None, None
