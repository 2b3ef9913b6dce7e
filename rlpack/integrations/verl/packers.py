"""verl's eight packing functions, with its signatures and results, on rlpack's index map."""

import inspect
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rlpack.integrations.verl.padding import bshd_width, thd_bounds
from rlpack.packing.arrays import Gather, Ints, boundaries, ranges, upload
from rlpack.packing.index_map import IndexMap
from rlpack.packing.packed import Packed, all_gather, thd_fields
from rlpack.packing.ragged import Ragged
from rlpack.packing.spec import Spec


def _mpu() -> Any:
    from megatron.core import parallel_state

    return parallel_state


def _cp(local_size: int | None = None, group: Any = None) -> tuple[int, int]:
    """This rank's context-parallel size and place, which dynamic CP sets for each micro-batch."""
    if local_size is None:
        return _mpu().get_context_parallel_world_size(), _mpu().get_context_parallel_rank()
    return local_size, dist.get_rank(group=group)


def _is_zigzag(cp_layout: str) -> bool:
    if cp_layout not in ("zigzag", "contiguous"):
        raise ValueError(f"Unsupported context parallel layout: {cp_layout}")
    return cp_layout == "zigzag"


def _index(lengths: Ints, bounds: Ints, cp: int, zigzag: bool = True) -> IndexMap:
    index = IndexMap(lengths, ranges(bounds[:-1], lengths), bounds, cp)
    if not zigzag:
        index.shards = np.arange(index.total).reshape(cp, -1)
    return index


def _params(
    bounds: Ints, device: torch.device, cp_layout: str | None = None, cp: int = 1, **extra: Any
) -> Any:
    from megatron.core.packed_seq_params import PackedSeqParams

    accepted = inspect.signature(PackedSeqParams).parameters if cp_layout else {}
    if "cp_partition_mode" in accepted or any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
        extra["cp_partition_mode"] = cp_layout
    elif cp_layout == "contiguous" and cp > 1:
        raise ValueError(
            "cp_layout='contiguous' needs a megatron-core with PackedSeqParams.cp_partition_mode"
        )
    return PackedSeqParams(qkv_format="thd", **thd_fields(bounds, device), **extra)


def _rolled(packed: Packed, zigzag: bool = True) -> Tensor:
    """verl's labels: each row's successor, wrapping around its sample, its slot or its buffer row."""
    index, rows = packed.index, packed.index.shards[packed.cp_rank]
    slot = index.bounds.searchsorted(rows, "right") - 1
    start, size = index.bounds[slot], np.diff(index.bounds)[slot] if zigzag else index.lengths[slot]
    if packed.layout == "thd" and zigzag and index.cp == 1:
        start, size = np.zeros_like(rows), np.full_like(rows, index.total)
    tokens = np.full(index.total + 1, -1)
    tokens[index.rows] = np.arange(len(index.rows))
    following = np.where(rows - start < size, start + (rows - start + 1) % size.clip(1), -1)
    return Gather(tokens[following], packed.device)(packed.token_ids).view(packed.input_ids.shape)


def _zigzag_positions(index: IndexMap, rank: int, roll: bool) -> Ints:
    """verl numbers padding too in the first half of a slot, and its roll leaves each chunk's last row alone."""
    rows = index.shards[rank]
    slot = index.bounds.searchsorted(rows, "right") - 1
    place, size = rows - index.bounds[slot], np.diff(index.bounds)[slot]
    positions = place * (place < np.maximum(index.lengths[slot], size // 2))
    if not roll:
        return positions
    last_of_chunk = (place + 1) % (size // (2 * index.cp)) == 0
    return np.where(last_of_chunk, positions * (place + 1 < size), np.roll(positions, -1))


def _unpack(output: Tensor, ragged: Ragged, index: IndexMap, rank: int, group: Any) -> Tensor:
    rows = torch.cat(all_gather(output, group, rank, index.cp)) if index.cp > 1 else output
    return ragged.restore(rows.flatten(0, 1).index_select(0, upload(index.places, output.device)))


def _unpack_thd(
    output: Tensor, ragged: Ragged, params: Any, local_cp: int | None = None, zigzag: bool = True
) -> Tensor:
    group = _mpu().get_context_parallel_group() if local_cp is None else params.cp_group
    cp, rank = _cp(local_cp, group)
    bounds = params.cu_seqlens_q_padded.cpu().numpy().astype(np.int64)
    return _unpack(output, ragged, _index(ragged.lengths, bounds, cp, zigzag), rank, group)


def preprocess_packed_seqs(
    input_ids: Tensor,
    attention_mask: Tensor,
    pre_process: bool = True,
    use_fp8_padding: bool = False,
) -> tuple[Tensor, Any]:
    ragged, (cp, rank) = Ragged.of(attention_mask, attention_mask), _cp()
    bounds = thd_bounds(
        ragged.lengths, _mpu().get_tensor_model_parallel_world_size(), cp, use_fp8_padding
    )
    if pre_process:
        input_ids = Packed(
            input_ids, ragged, _index(ragged.lengths, bounds, cp), "thd", rank
        ).input_ids
    return input_ids, _params(bounds, input_ids.device)


def postprocess_packed_seqs(
    output: Tensor,
    packed_seq_params: Any,
    attention_mask: Tensor,
    batch_size: int,
    seq_len: int,
    post_process: bool = True,
) -> Tensor:
    return (
        _unpack_thd(output, Ragged.of(attention_mask, attention_mask), packed_seq_params)
        if post_process
        else output
    )


def preprocess_bshd(
    input_ids: Tensor,
    attention_mask: Tensor,
    position_ids: Tensor,
    sequence_parallel: bool = False,
    pre_process: bool = True,
    use_fp8_padding: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    if _cp()[0] > 1:
        raise ValueError(
            "verl's mask form of BSHD has no context parallelism: use preprocess_bshd_engine"
        )
    ragged, tp = (
        Ragged.of(attention_mask, attention_mask),
        _mpu().get_tensor_model_parallel_world_size(),
    )
    spec = Spec(
        recipe="blockwise" if use_fp8_padding else "none",
        tp=tp,
        sequence_parallel=sequence_parallel,
    )
    packed = Packed(attention_mask, ragged, IndexMap.bshd(ragged.lengths, spec), "bshd")
    return (
        packed.pack(input_ids) if pre_process else input_ids,
        packed.input_ids,
        packed.pack(position_ids),
    )


def postprocess_bshd(
    result: Tensor,
    attention_mask: Tensor,
    original_attention_mask: Tensor,
    origin_seqlen: int,
    post_process: bool = True,
) -> Tensor:
    if not post_process:
        return result
    original = Ragged.of(original_attention_mask, original_attention_mask)
    return original.restore(Ragged.of(attention_mask, attention_mask).tokens(result))


def preprocess_thd_engine(
    input_ids: Tensor,
    pre_process: bool = True,
    need_roll: bool = False,
    use_fp8_padding: bool = False,
    local_cp_size: int | None = None,
    min_local_rows: int | None = None,
    pad_to_length_bucket: int | None = None,
    cp_layout: str = "zigzag",
) -> tuple[Tensor, Any, Tensor | None]:
    zigzag, ragged, dynamic = _is_zigzag(cp_layout), Ragged.of(input_ids, None), {}
    if local_cp_size is not None:
        group = _mpu().get_dynamic_data_context_parallel_groups(group_size=local_cp_size)
        dynamic = {"local_cp_size": local_cp_size, "cp_group": group}
    (cp, rank), tp = (
        _cp(local_cp_size, dynamic.get("cp_group")),
        _mpu().get_tensor_model_parallel_world_size(),
    )
    bounds = thd_bounds(
        ragged.lengths, tp, cp, use_fp8_padding, zigzag, min_local_rows, pad_to_length_bucket
    )
    params = _params(bounds, input_ids.device, cp_layout, cp, **dynamic)
    if not pre_process:
        return input_ids, params, None
    index = _index(ragged.lengths, bounds, cp, zigzag)
    packed = Packed(input_ids, ragged, index, "thd", rank)
    if cp > 1 and zigzag:
        positions = upload(_zigzag_positions(index, rank, need_roll), packed.device)[None]
    elif need_roll:
        positions = _rolled(
            Packed(
                upload(index.positions, packed.device), Ragged(ragged.lengths), index, "thd", rank
            ),
            zigzag,
        )
    else:
        positions = packed.position_ids
    return _rolled(packed, zigzag) if need_roll else packed.input_ids, params, positions


def postprocess_thd_engine(
    output: Tensor,
    packed_seq_params: Any,
    input_ids: Tensor,
    batch_size: int,
    post_process: bool = True,
    local_cp_size: int | None = None,
    cp_layout: str = "zigzag",
) -> Tensor:
    zigzag = _is_zigzag(cp_layout)
    if not post_process:
        return output
    return _unpack_thd(output, Ragged.of(input_ids, None), packed_seq_params, local_cp_size, zigzag)


def preprocess_bshd_engine(
    input_ids: Tensor,
    pre_process: bool = True,
    need_roll: bool = False,
    use_fp8_padding: bool = False,
    forced_max_seqlen: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    ragged, (cp, rank) = Ragged.of(input_ids, None), _cp()
    count, longest, tp = (
        len(ragged.lengths),
        int(ragged.lengths.max()),
        _mpu().get_tensor_model_parallel_world_size(),
    )
    width = bshd_width(
        longest if forced_max_seqlen is None else forced_max_seqlen, count, tp, cp, use_fp8_padding
    )
    if width < longest:
        raise ValueError(
            f"forced_max_seqlen={forced_max_seqlen} cannot hold a sample of {longest} tokens"
        )
    packed = Packed(
        input_ids, ragged, _index(ragged.lengths, np.arange(count + 1) * width, cp), "bshd", rank
    )
    positions = upload(packed.index.shards[rank, : width // cp], packed.device).expand(packed.shape)
    return _rolled(packed) if need_roll else packed.input_ids, ~packed.padding_mask, positions


def postprocess_bshd_engine(
    output: Tensor, attention_mask: Tensor, post_process: bool = True
) -> Tensor:
    if not post_process:
        return output
    if output.shape[:2] != attention_mask.shape:
        raise ValueError(
            f"output has shape {tuple(output.shape)}, but the mask has {tuple(attention_mask.shape)}"
        )
    (cp, rank), group, here = (
        _cp(),
        _mpu().get_context_parallel_group(),
        attention_mask.bool().sum(1),
    )
    lengths = (
        (torch.stack(all_gather(here, group, rank, cp)).sum(0) if cp > 1 else here).cpu().numpy()
    )
    ragged = Ragged(lengths, offsets=upload(boundaries(lengths), output.device))
    if cp == 1:
        return ragged.restore(Ragged.of(output, attention_mask).tokens(output))
    return _unpack(
        output,
        ragged,
        _index(lengths, np.arange(len(lengths) + 1) * output.shape[1] * cp, cp),
        rank,
        group,
    )
