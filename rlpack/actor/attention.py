"""rlpack's attention inside a Megatron layer: RoPE by position, gathered keys, attention over runs.

A micro-batch's `Context` travels on its PackedSeqParams, which Megatron hands to every layer,
also when it recomputes one in the backward pass.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor, nn

from rlpack.ops.attention import attention
from rlpack.ops.handover import Handover
from rlpack.ops.layers import Rope
from rlpack.ops.recurrence import Recurrence
from rlpack.ops.remaking import remade_for_backward
from rlpack.ops.runs import Runs
from rlpack.packing.ancestors import Ancestors
from rlpack.packing.arrays import Ints, upload
from rlpack.packing.index_map import IndexMap
from rlpack.packing.lineage import Lineage
from rlpack.packing.packed import Packed
from rlpack.packing.ragged import Ragged


class Extras(NamedTuple):
    """What a micro-batch may have beyond its packing."""

    handover: Handover = Handover()
    ancestors: Ancestors | None = None
    last_rows: Ints | None = None
    """The rows that the last layer's attention answers. None for all."""


@dataclass(eq=False)
class Context:
    """What every layer's attention needs to know of one micro-batch.

    Megatron hands a layer [T, heads, d] for THD, and [S, B, heads, d] for BSHD.
    """

    packed: Packed
    rope: Rope | None
    cp_group: dist.ProcessGroup
    extras: Extras = Extras()
    _angles: dict[torch.dtype, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @property
    def is_thd(self) -> bool:
        return self.packed.layout == "thd"

    def params(self) -> PackedSeqParams:
        """The model's `packed_seq_params` argument, which carries this context."""
        if self.is_thd:
            params = PackedSeqParams(qkv_format="thd", **self.packed.thd_fields)
        else:
            params = PackedSeqParams(qkv_format="sbhd")
        params.rlpack = self
        return params

    def rotate(self, heads: Tensor) -> Tensor:
        """Apply RoPE to queries or keys, by each row's position in its sample."""
        if self.rope is None:
            return heads
        if heads.dtype not in self._angles:
            positions = self.packed.position_ids
            positions = positions[0] if self.is_thd else positions.T
            self._angles[heads.dtype] = self.rope.angles(positions, heads.dtype)
        cos, sin = self._angles[heads.dtype]
        return self.rope(heads, cos, sin)

    def is_plain(self, layer: nn.Module) -> bool:
        """Whether any attention for packed sequences could stand in for this layer's."""
        handover = self.extras.handover
        is_tied = handover.own is not None or self.extras.ancestors is not None
        return not (self.packed.shared or is_tied or self._answers_fewer(layer))

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        """The attention's output, with its heads joined, in the layout of `query`."""
        # A contiguous value lets go of the fused projection that it is a view of.
        query, key, value = (self._as_rows(heads).contiguous() for heads in (query, key, value))
        runs = self._runs
        if self._answers_fewer(layer):
            runs = self._last_runs
            query = query.index_select(0, self._last_rows)

        handover = self.extras.handover
        seen = []
        recipes = []
        for name, own in ((layer, "key"), key), ((layer, "value"), value):
            seen.append(self._from_all_ranks(handover.pooled(name, own)))
            recipes.append((seen[-1], partial(self._seen_again, name, own.detach())))
        # Only this piece's rows on this rank wait for the backward pass.
        has_others = self.packed.index.cp > 1 or self.extras.ancestors is not None
        with remade_for_backward(*recipes) if has_others else contextlib.nullcontext():
            output = attention(query, seen[0], seen[1], runs, scale).flatten(1)
        if self.is_thd:
            return output
        return output.unflatten(0, self.packed.shape).transpose(0, 1).contiguous()

    def attend_in_layer(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None = None,
    ) -> Tensor:
        """RoPE and attention, from [S, B, heads, d] to [S, B, heads * d] in either layout."""
        if self.is_thd:
            query, key, value = (heads.squeeze(1) for heads in (query, key, value))
        output = self.attend(layer, self.rotate(query), self.rotate(key), value, scale)
        return output[:, None] if self.is_thd else output

    def answered(self, layer: nn.Module, rows: Tensor) -> Tensor:
        """Those of [S, B, ...] that this layer gives an output for."""
        return rows.index_select(0, self._last_rows) if self._answers_fewer(layer) else rows

    @cached_property
    def recurrence(self) -> Recurrence:
        """The same micro-batch, for recurrent layers."""
        index = self.packed.index
        handover = self.extras.handover
        lineage = Lineage.of(index, self.extras.ancestors, handover.own is not None)
        return Recurrence(
            lineage, self.packed.device, handover, self.cp_group, index.shards.ravel()
        )

    def _as_rows(self, heads: Tensor) -> Tensor:
        return heads if self.is_thd else heads.transpose(0, 1).flatten(0, 1)

    def _answers_fewer(self, layer: nn.Module) -> bool:
        return self.extras.last_rows is not None and hasattr(layer, "rlpack_is_last")

    def _from_all_ranks(self, rows: Tensor) -> Tensor:
        if self.packed.index.cp == 1:
            return rows
        shards = gather_from_sequence_parallel_region(rows, group=self.cp_group)
        return shards.index_select(0, self._row_order)

    def _seen_again(self, name: tuple[nn.Module, str], own: Tensor) -> Tensor:
        return self._from_all_ranks(self.extras.handover.joined(name, own))

    @cached_property
    def _runs(self) -> Runs:
        return Runs.of(self.packed.index, self.packed.cp_rank, self.extras.ancestors)

    @cached_property
    def _last_runs(self) -> Runs:
        assert self.extras.last_rows is not None
        return self._runs.for_queries(self.extras.last_rows)

    @cached_property
    def _last_rows(self) -> Tensor:
        assert self.extras.last_rows is not None
        return upload(self.extras.last_rows, self.packed.device)

    @cached_property
    def _row_order(self) -> Tensor:
        """Puts the ranks' gathered shards back in the order of their rows."""
        index = self.packed.index
        shards = index.shards
        if self.extras.ancestors is not None:
            shards = np.concatenate([shards, index.total + self.extras.ancestors.shards], axis=1)
        return upload(shards.ravel().argsort(), self.packed.device)


def context_of(query: Tensor, params: Any, rope: Rope | None, group: dist.ProcessGroup) -> Context:
    """The batch's own context. If another packer made the batch, every slot is one sequence."""
    if hasattr(params, "rlpack"):
        return params.rlpack
    if params is None:
        width = len(query) * group.size()
        bounds = np.arange(query.shape[1] + 1) * width
    else:
        padded = params.cu_seqlens_q_padded
        given = params.cu_seqlens_q if padded is None else padded
        bounds = np.unique(given.cpu().numpy()).astype(np.int64)

    index = IndexMap(np.diff(bounds), np.arange(bounds[-1]), bounds, group.size())
    no_ids = torch.zeros(index.total, device=query.device)
    layout = "bshd" if params is None else "thd"
    packed = Packed(no_ids, Ragged(index.lengths), index, layout, group.rank())
    context = Context(packed, rope, group)
    if params is not None:
        params.rlpack = context  # for the next layer
    return context


class RunAttention(nn.Module):
    """A `core_attention` for Megatron's layer specs that runs THD and CP on any device."""

    def __init__(
        self, config: Any, *, pg_collection: Any, softmax_scale: float | None = None, **_: Any
    ) -> None:
        super().__init__()
        self.rope: Rope | None = getattr(config, "rlpack_rope", None)
        self.cp_group = pg_collection.cp
        self.scale = softmax_scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **kwargs: Any) -> Tensor:
        context = context_of(query, kwargs.get("packed_seq_params"), self.rope, self.cp_group)
        return context.attend(self, context.rotate(query), context.rotate(key), value, self.scale)


def is_te(core: nn.Module) -> bool:
    """Whether a `core_attention` is Transformer Engine's, without importing it."""
    return type(core).__name__ == "TEDotProductAttention"


def keeps_amax_history(config: Any) -> bool:
    """Whether a `TransformerConfig` asks for delayed scaling.

    All ranks reduce that history as one buffer, which Transformer Engine's attention joins at its
    first call. So that attention must not run on some ranks and be passed over on others.
    """
    return bool(config.fp8) and config.fp8_recipe == "delayed"


def convert(gpt: Any) -> None:
    """Let a model's stock attention run rlpack's micro-batches.

    The model's state is unchanged, and so are its other calls.
    """
    for layer in gpt.decoder.layers:
        block = layer.self_attention
        core = getattr(block, "core_attention", None)
        if core is None or isinstance(core, RunAttention) or isinstance(core.forward, _Converted):
            continue
        scale = getattr(block, "softmax_scale", gpt.config.softmax_scale)  # latent attention's own
        runs_plain_batches = is_te(core) and not keeps_amax_history(gpt.config)
        core.forward = _Converted(
            core, core.forward, runs_plain_batches, scale, gpt.config, gpt.pg_collection.cp
        )


@dataclass(eq=False)
class _Converted:
    """The `forward` of a stock attention. It stays, since recomputation calls it again later."""

    core: nn.Module
    stock: Callable[..., Tensor]
    runs_plain_batches: bool
    """Whether the stock kernel is the better one for a batch that shares nothing."""
    scale: float | None
    config: Any
    cp_group: dist.ProcessGroup

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        params = kwargs.get("packed_seq_params")
        # A model that rlpack built has no other RoPE, so it needs ours on any batch.
        rope = getattr(self.config, "rlpack_rope", None)
        if rope is None and not hasattr(params, "rlpack"):
            return self.stock(query, key, value, *args, **kwargs)

        context = context_of(query, params, rope, self.cp_group)
        query = context.rotate(query)
        key = context.rotate(key)
        is_half_precision = query.itemsize == 2
        if self.runs_plain_batches and is_half_precision and context.is_plain(self.core):
            kwargs["packed_seq_params"] = context.packed.packed_seq_params()
            return self.stock(query, key, value, *args, **kwargs)
        return context.attend(self.core, query, key, value, self.scale)
