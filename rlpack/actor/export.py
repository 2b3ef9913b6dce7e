"""Stream whole tensors, under Hugging Face names, out of any parallel layout.

The ranks first tell each other what they hold, so every refusal comes on all of them and before
any weight moves. A shard that is made of whole blocks is quantised where it lies. One that cuts
a block is gathered first, so the bytes never depend on the layout.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from torch import Tensor

from rlpack.actor.mapping import EMBEDDING, LM_HEAD, Shard
from rlpack.actor.parallel import current_device
from rlpack.ops.fp8_blocks import BLOCK, E4M3
from rlpack.quant import formats
from rlpack.quant.formats import Quantized

BUCKET_BYTES = 512 * 2**20
Bucket = dict[str, Tensor | Quantized]


def is_quantized(name: str) -> bool:
    """Attention, MLP and expert matrices. Embeddings, norms, biases, routers and the head are left alone."""
    return name.endswith("_proj.weight")


@dataclass
class _Entry:
    shape: tuple[int, ...]
    """Of one shard."""
    dtype: torch.dtype
    axis: int
    owners: dict[int, int] = field(default_factory=dict)
    """For each shard along the axis, a rank that holds it."""
    amax: float = 0.0
    """Over the fused parameter: servers want one NVFP4 scale for q, k and v, and one for gate and up."""

    @property
    def whole(self) -> list[int]:
        return [
            size * len(self.owners) if axis == self.axis else size
            for axis, size in enumerate(self.shape)
        ]


def _held_in_fp8(shard: Shard) -> Quantized | None:
    """A parameter that Transformer Engine keeps in 128x128 blocks, without the padding of its scales."""
    if not getattr(shard.parameter, "_is_2D_scaled", False):
        return None
    held: Any = shard.parameter
    rows, columns = (-(-size // BLOCK) for size in held.shape)
    return Quantized(
        "fp8_block", held._rowwise_data.view(E4M3), held._rowwise_scale_inv[:rows, :columns]
    )


def _plain(shard: Shard) -> Tensor:
    held = _held_in_fp8(shard)
    return (
        shard if held is None else shard._replace(fused=held.dequantize(shard.fused.dtype))
    ).view


def _quantized(shard: Shard, format: str, amax: float) -> list[Tensor]:
    """The shard's data and scales as [groups, rows, ...]."""
    held, group = _held_in_fp8(shard), len(shard.fused) // shard.groups
    edges = (shard.rows.start, shard.rows.stop, group)
    if (
        held
        and format == held.format
        and (shard.shape[0] == len(held.data) or not any(x % BLOCK for x in edges))
    ):
        blocks = slice(shard.rows.start // BLOCK, -(-shard.rows.stop // BLOCK))
        return [
            shard._replace(fused=held.data).view,
            shard._replace(fused=held.scale, rows=blocks).view,
        ]
    made = formats.quantize(_plain(shard).flatten(0, 1), format, name=shard.name, amax=amax)
    return [made.data[None], made.scale[None]]


def _catalogue(own: dict[str, Shard], check_finite: bool) -> dict[str, _Entry]:
    tp_rank, names = mpu.get_tensor_model_parallel_rank(), list(own)
    magnitudes = torch.stack([formats.largest(_plain(shard)) for shard in own.values()]).tolist()
    fused: dict[int, float] = {}
    for name, magnitude in zip(names, magnitudes, strict=True):
        fused[id(own[name].parameter)] = max(magnitude, fused.get(id(own[name].parameter), 0.0))
    mine = [
        (
            s.name,
            _Entry(s.shape, s.fused.dtype, s.axis or 0, amax=fused[id(s.parameter)]),
            s.axis is not None,
            magnitude,
        )
        for s, magnitude in zip(own.values(), magnitudes, strict=True)
    ]
    listed: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(listed, (tp_rank, mine))
    entries: dict[str, _Entry] = {}
    for rank, (part, held) in enumerate(listed):
        for name, entry, split, magnitude in held:
            if check_finite:
                formats.refuse_non_finite(name, magnitude)
            known = entries.setdefault(name, entry)
            known.owners.setdefault(part if split else 0, rank)
            known.amax = max(known.amax, entry.amax)
    return dict(sorted(entries.items()))


def broadcast(tensor: Tensor, source: int) -> None:
    """The one collective that moves weights. NCCL needs a contiguous tensor, so any other is copied."""
    buffer = tensor.contiguous()
    dist.broadcast(buffer.view(-1).view(torch.uint8), source)
    if buffer is not tensor and dist.get_rank() != source:
        tensor.copy_(buffer)


def _fill(whole: Tensor, entry: _Entry, own: Tensor | None) -> Tensor:
    for index, part in enumerate(whole.chunk(len(entry.owners), entry.axis)):
        if own is not None and entry.owners[index] == dist.get_rank():
            part.unflatten(0, own.shape[:2]).copy_(own)
        if dist.get_world_size() > 1:
            broadcast(part, entry.owners[index])
    return whole


def _gather(
    name: str, entry: _Entry, shard: Shard | None, format: str | None, dtype: torch.dtype | None
) -> Tensor | Quantized:
    shard = shard if dist.get_rank() in entry.owners.values() else None
    if format and (
        len(entry.owners) == 1
        or entry.shape[entry.axis] % formats.FORMATS[format].block[entry.axis] == 0
    ):
        out = formats.skeleton(entry.whole, format, current_device(), name)
        parts = _quantized(shard, format, entry.amax) if shard else [None, None]
        _fill(out.data, entry, parts[0])
        _fill(out.scale, entry, parts[1])
        if out.global_scale is not None:
            out.global_scale.copy_(formats.nvfp4_global_scale(entry.amax))
        return out
    whole = torch.empty(
        entry.whole, dtype=entry.dtype if format else dtype or entry.dtype, device=current_device()
    )
    _fill(whole, entry, _plain(shard) if shard else None)
    return formats.quantize(whole, format, name=name, amax=entry.amax) if format else whole


def buckets(
    shards: Iterable[Shard],
    vocab_size: int,
    format: str | None = None,
    dtype: torch.dtype | None = None,
    bucket_bytes: int = BUCKET_BYTES,
    *,
    check_finite: bool = True,
) -> Iterator[Bucket]:
    """Fresh, contiguous tensors in the order of their names. A tensor too large for a bucket travels alone.

    `bucket_bytes` bounds the memory: it covers the bucket being filled, the one before it, which
    a loop still holds, and the tensor in transit.
    """
    own = {shard.name: shard for shard in shards}
    entries, bucket, held = _catalogue(own, check_finite), Bucket(), 0
    chosen = {name: format if is_quantized(name) else None for name in entries}
    for name, entry in entries.items():
        if format and chosen[name]:
            formats.skeleton(
                entry.whole, format, "meta", name
            )  # refuses a shape that the format cannot hold
    for name, entry in entries.items():
        if (
            bucket
            and held + 2 * torch.Size(entry.whole).numel() * entry.dtype.itemsize
            > bucket_bytes // 2
        ):
            yield bucket
            bucket, held = Bucket(), 0
        tensor = _gather(name, entry, own.get(name), chosen[name], dtype)
        bucket[name] = (
            tensor[:vocab_size]
            if isinstance(tensor, Tensor) and name in (EMBEDDING, LM_HEAD)
            else tensor
        )
        held += tensor.nbytes
    yield bucket
