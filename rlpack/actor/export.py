"""Stream whole tensors, under Hugging Face names, out of any parallel layout.

The ranks first tell each other what they hold, so every refusal comes on all of them and before
any weight moves. A shard that is made of whole blocks is quantised where it lies. One that cuts
a block is gathered first, so the bytes never depend on the layout.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from torch import Tensor

from rlpack.actor.mapping import Shard
from rlpack.actor.parallel import current_device
from rlpack.models.layout import Layout
from rlpack.ops.fp8_blocks import BLOCK, E4M3
from rlpack.packing.ranks import from_every_rank
from rlpack.quant import formats
from rlpack.quant.formats import Quantized

BUCKET_BYTES = 512 * 2**20
Bucket = dict[str, Tensor | Quantized]


@dataclass
class _Entry:
    """What all ranks know of one Hugging Face tensor."""

    layout: Layout
    shard_shape: tuple[int, ...]
    dtype: torch.dtype
    largest: float
    """The largest magnitude in this tensor."""
    fused_largest: float
    """In the fused parameter: servers want one NVFP4 scale for q, k and v, one for gate and up."""
    owners: dict[int, int] = field(default_factory=dict)
    """For each shard along the axis, a rank that holds it."""

    @property
    def axis(self) -> int:
        return self.layout.split_axis or 0

    @property
    def whole_shape(self) -> list[int]:
        shape = list(self.shard_shape)
        shape[self.axis] *= len(self.owners)
        return shape

    def splits_between_blocks(self, format: str) -> bool:
        block = formats.FORMATS[format].block[self.axis]
        return len(self.owners) == 1 or self.shard_shape[self.axis] % block == 0


def buckets(
    shards: Iterable[Shard],
    format: str | None = None,
    dtype: torch.dtype | None = None,
    bucket_bytes: int = BUCKET_BYTES,
    *,
    check_finite: bool = True,
) -> Iterator[Bucket]:
    """Fresh, contiguous tensors in the order of their names. Every rank must iterate.

    Args:
        shards: All that this rank holds.
        format: One of `rlpack.quant`, for the layers' matrices.
        dtype: For all that is not quantised. None keeps each tensor's own.
        bucket_bytes: Bounds the memory. It covers the bucket being filled, the one before it,
            which a loop still holds, and the tensor in transit. A larger tensor travels alone.
        check_finite: Whether to refuse a tensor that holds NaN or an infinity.

    Raises:
        InputError: A weight is not finite, or has a shape that the format cannot hold.
    """
    own = {shard.name: shard for shard in shards}
    entries = _catalogue(own, check_finite)
    for name, entry in entries.items():
        if format and entry.layout.is_layer_matrix:
            formats.skeleton(entry.whole_shape, format, "meta", name)  # checks the shape

    bucket = Bucket()
    filled = 0
    for name, entry in entries.items():
        in_transit = 2 * math.prod(entry.whole_shape) * entry.dtype.itemsize  # and a copy
        if bucket and filled + in_transit > bucket_bytes // 2:
            yield bucket
            bucket = Bucket()
            filled = 0
        shard = own[name] if dist.get_rank() in entry.owners.values() else None
        if format and entry.layout.is_layer_matrix:
            bucket[name] = _gather_quantized(name, entry, shard, format)
        else:
            whole = _gather_plain(entry, shard, dtype or entry.dtype)
            bucket[name] = whole[: entry.layout.vocab_size]
        filled += bucket[name].nbytes
    yield bucket


def _catalogue(own: dict[str, Shard], check_finite: bool) -> dict[str, _Entry]:
    # One copy from the device, and not one for each tensor.
    magnitudes = torch.stack([formats.largest(_plain(shard)) for shard in own.values()]).tolist()
    largest = dict(zip(own, magnitudes, strict=True))
    own_entries = {}
    for name, shard in own.items():
        fused_largest = max(largest[sibling] for sibling in shard.layout.names)
        own_entries[name] = _Entry(
            shard.layout, shard.shape, shard.fused.dtype, largest[name], fused_largest
        )

    everyone = from_every_rank((mpu.get_tensor_model_parallel_rank(), own_entries))
    entries: dict[str, _Entry] = {}
    for rank, (tp_rank, rank_entries) in enumerate(everyone):
        for name, entry in rank_entries.items():
            if check_finite:
                formats.refuse_non_finite(name, entry.largest)
            known = entries.setdefault(name, entry)
            known.owners.setdefault(0 if entry.layout.split_axis is None else tp_rank, rank)
            known.fused_largest = max(known.fused_largest, entry.fused_largest)
    return dict(sorted(entries.items()))


def _gather_plain(entry: _Entry, shard: Shard | None, dtype: torch.dtype) -> Tensor:
    whole = torch.empty(entry.whole_shape, dtype=dtype, device=current_device())
    _assemble(whole, entry, None if shard is None else _plain(shard))
    return whole


def _gather_quantized(name: str, entry: _Entry, shard: Shard | None, format: str) -> Quantized:
    if not entry.splits_between_blocks(format):
        plain = _gather_plain(entry, shard, entry.dtype)
        return formats.quantize(plain, format, name=name, amax=entry.fused_largest)

    whole = formats.skeleton(entry.whole_shape, format, current_device(), name)
    data, scale = (None, None) if shard is None else _quantized(shard, format, entry.fused_largest)
    _assemble(whole.data, entry, data)
    _assemble(whole.scale, entry, scale)
    if whole.global_scale is not None:
        whole.global_scale.copy_(formats.nvfp4_global_scale(entry.fused_largest))
    return whole


def _assemble(whole: Tensor, entry: _Entry, own: Tensor | None) -> None:
    """Fill each part of `whole` from its owner, whose shard is [groups, rows, ...]."""
    for index, part in enumerate(whole.chunk(len(entry.owners), entry.axis)):
        owner = entry.owners[index]
        if own is not None and owner == dist.get_rank():
            part.unflatten(0, own.shape[:2]).copy_(own)
        if dist.get_world_size() > 1:
            broadcast(part, owner)


def broadcast(tensor: Tensor, source: int) -> None:
    """The one collective that gathers weights. A strided tensor is copied, as NCCL requires."""
    buffer = tensor.contiguous()
    dist.broadcast(buffer.view(-1).view(torch.uint8), source)
    if buffer is not tensor and dist.get_rank() != source:
        tensor.copy_(buffer)


def _held_in_fp8(shard: Shard) -> Quantized | None:
    """A parameter that Transformer Engine keeps in 128x128 blocks, without its scales' padding."""
    held: Any = shard.fused
    if not getattr(held, "_is_2D_scaled", False):
        return None
    rows, columns = (math.ceil(size / BLOCK) for size in held.shape)
    scale = held._rowwise_scale_inv[:rows, :columns]
    return Quantized("fp8_block", held._rowwise_data.view(E4M3), scale)


def _plain(shard: Shard) -> Tensor:
    """[groups, rows, ...] in the parameter's own dtype."""
    held = _held_in_fp8(shard)
    if held is None:
        return shard.view
    return shard.layout.view(held.dequantize(shard.fused.dtype), shard.name)


def _quantized(shard: Shard, format: str, amax: float) -> tuple[Tensor, Tensor]:
    """The shard's data and scales, each as [groups, rows, ...]."""
    held = _held_in_fp8(shard)
    layout = shard.layout
    is_whole_blocks = len(layout.rows) == 1 or all(rows % BLOCK == 0 for rows in layout.rows)
    if held is not None and held.format == format and is_whole_blocks:
        block_rows = tuple(math.ceil(rows / BLOCK) for rows in layout.rows)
        scale_layout = Layout(layout.names, block_rows, layout.split_axis)
        return layout.view(held.data, shard.name), scale_layout.view(held.scale, shard.name)
    made = formats.quantize(_plain(shard).flatten(0, 1), format, name=shard.name, amax=amax)
    return made.data[None], made.scale[None]
