"""rlpack's attention inside a Megatron layer: RoPE by position, gathered keys, attention over runs.

A micro-batch's `Context` travels on its PackedSeqParams, which Megatron hands to every layer,
also when it recomputes one in the backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor, nn

from rlpack.ops.attention import attention
from rlpack.ops.layers import Rope
from rlpack.ops.runs import Runs
from rlpack.packing.arrays import upload
from rlpack.packing.index_map import IndexMap
from rlpack.packing.packed import Packed
from rlpack.packing.ragged import Ragged


@dataclass(eq=False)
class Context:
    packed: Packed
    rope: Rope | None
    cp_group: dist.ProcessGroup
    _angles: dict[torch.dtype, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def params(self) -> PackedSeqParams:
        thd = self.packed.layout == "thd"
        params = PackedSeqParams(
            qkv_format="thd" if thd else "sbhd", **(self.packed.thd_fields if thd else {})
        )
        params.rlpack = self
        return params

    @cached_property
    def runs(self) -> Runs:
        return Runs.of(self.packed.index, self.packed.cp_rank)

    @cached_property
    def _row_order(self) -> Tensor:
        return upload(self.packed.index.shards.ravel().argsort(), self.packed.device)

    def rotate(self, x: Tensor) -> Tensor:
        """x is [T, heads, d] or [S, B, heads, d]."""
        if self.rope is None:
            return x
        if x.dtype not in self._angles:
            positions = self.packed.position_ids
            self._angles[x.dtype] = self.rope.angles(
                positions[0] if x.dim() == 3 else positions.T, x.dtype
            )
        return self.rope(x, *self._angles[x.dtype])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        q, k, v = (
            x if x.dim() == 3 else x.transpose(0, 1).flatten(0, 1) for x in (query, key, value)
        )
        if self.packed.index.cp > 1:
            both = gather_from_sequence_parallel_region(torch.cat([k, v], 1), group=self.cp_group)
            k, v = both.index_select(0, self._row_order).chunk(2, 1)
        # A contiguous value lets go of the fused projection that it is a view of.
        out = attention(q.contiguous(), k.contiguous(), v.contiguous(), self.runs, scale).flatten(1)
        return (
            out
            if query.dim() == 3
            else out.unflatten(0, self.packed.shape).transpose(0, 1).contiguous()
        )


def _stock_context(
    query: Tensor, params: Any, rope: Rope | None, group: dist.ProcessGroup
) -> Context:
    """The context of a batch that another packer made: every slot is one sequence."""
    if params is None:
        bounds = np.arange(query.shape[1] + 1) * len(query) * group.size()
    else:
        padded = params.cu_seqlens_q_padded
        bounds = np.unique(
            (params.cu_seqlens_q if padded is None else padded).cpu().numpy()
        ).astype(np.int64)
    index = IndexMap(np.diff(bounds), np.arange(bounds[-1]), bounds, group.size())
    ids = torch.zeros(index.total, device=query.device)
    context = Context(
        Packed(ids, Ragged(index.lengths), index, "thd" if params else "bshd", group.rank()),
        rope,
        group,
    )
    if params is not None:
        params.rlpack = context
    return context


class RunAttention(nn.Module):
    """A `core_attention` for Megatron's layer specs that runs THD and context parallelism on any device."""

    def __init__(
        self, config: Any, *, pg_collection: Any, softmax_scale: float | None = None, **_: Any
    ) -> None:
        super().__init__()
        self.rope: Rope | None = getattr(config, "rlpack_rope", None)
        self.cp_group, self.scale = pg_collection.cp, softmax_scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **kwargs: Any) -> Tensor:
        params = kwargs.get("packed_seq_params")
        context = getattr(params, "rlpack", None) or _stock_context(
            query, params, self.rope, self.cp_group
        )
        return context.attend(context.rotate(query), context.rotate(key), value, self.scale)


def is_te(core: nn.Module) -> bool:
    return type(core).__name__ == "TEDotProductAttention"


def convert(gpt: Any) -> None:
    """Let a model's stock attention run rlpack's micro-batches. Its state is unchanged, and so are its other calls."""
    for core in (layer.self_attention.core_attention for layer in gpt.decoder.layers):
        if not isinstance(core, RunAttention) and not isinstance(core.forward, _Converted):
            core.forward = _Converted(core.forward, is_te(core), gpt.config, gpt.pg_collection.cp)


@dataclass(eq=False)
class _Converted:
    stock: Callable[..., Tensor]
    fused: bool
    config: Any
    cp_group: dist.ProcessGroup

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        params, rope = kwargs.get("packed_seq_params"), getattr(self.config, "rlpack_rope", None)
        context: Context | None = getattr(params, "rlpack", None)
        if context is None and rope is None:
            return self.stock(q, k, v, *args, **kwargs)
        context = context or _stock_context(
            q, params, rope, self.cp_group
        )  # a model that we built has no other RoPE
        q, k = context.rotate(q), context.rotate(k)
        if self.fused and not context.packed.shared and q.itemsize == 2:
            return self.stock(
                q, k, v, *args, **kwargs | {"packed_seq_params": context.packed.packed_seq_params()}
            )
        return context.attend(q, k, v, self.config.softmax_scale)
