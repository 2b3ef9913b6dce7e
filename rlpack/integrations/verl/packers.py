"""verl's eight packing functions, with its signatures and results, on rlpack's index map.

The four that end in `_engine` take jagged tensors, and the others [B, S] under a mask.
"""

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rlpack.errors import InputError
from rlpack.integrations.verl.padding import bshd_width, thd_bounds
from rlpack.integrations.verl.rows import index_map, rolled, zigzag_positions
from rlpack.packing.arrays import Ints, boundaries, upload
from rlpack.packing.index_map import IndexMap
from rlpack.packing.packed import Packed, all_gather, thd_fields
from rlpack.packing.ragged import Ragged
from rlpack.packing.spec import Spec


def preprocess_packed_seqs(
    input_ids: Tensor,
    attention_mask: Tensor,
    pre_process: bool = True,
    use_fp8_padding: bool = False,
) -> tuple[Tensor, Any]:
    """This rank's [1, T/cp, ...] rows, and the `PackedSeqParams`."""
    ragged = _under_mask(attention_mask)
    cp = _context_parallel()
    bounds = thd_bounds(ragged.lengths, _tp(), cp.size, use_fp8_padding)
    if pre_process:
        index = index_map(ragged.lengths, bounds, cp.size)
        input_ids = Packed(input_ids, ragged, index, "thd", cp.rank).input_ids
    return input_ids, _params(bounds, input_ids.device)


def postprocess_packed_seqs(
    output: Tensor,
    packed_seq_params: Any,
    attention_mask: Tensor,
    batch_size: int,
    seq_len: int,
    post_process: bool = True,
) -> Tensor:
    """[B, S, ...] from this rank's packed rows."""
    if not post_process:
        return output
    return _unpack_thd(output, _under_mask(attention_mask), packed_seq_params, _context_parallel())


def preprocess_bshd(
    input_ids: Tensor,
    attention_mask: Tensor,
    position_ids: Tensor,
    sequence_parallel: bool = False,
    pre_process: bool = True,
    use_fp8_padding: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Ids, mask and positions, padded on the right only. verl's own lacks `use_fp8_padding`."""
    if _context_parallel().size > 1:
        raise InputError(
            "verl's mask form of BSHD has no context parallelism: use preprocess_bshd_engine"
        )
    ragged = _under_mask(attention_mask)
    recipe = "blockwise" if use_fp8_padding else "none"
    spec = Spec(recipe=recipe, tp=_tp(), sequence_parallel=sequence_parallel)
    packed_mask = Packed(attention_mask, ragged, IndexMap.bshd(ragged.lengths, spec), "bshd")
    if pre_process:
        input_ids = packed_mask.pack(input_ids)
    return input_ids, packed_mask.input_ids, packed_mask.pack(position_ids)


def postprocess_bshd(
    result: Tensor,
    attention_mask: Tensor,
    original_attention_mask: Tensor,
    origin_seqlen: int,
    post_process: bool = True,
) -> Tensor:
    """[B, S, ...] with the padding where it was."""
    if not post_process:
        return result
    tokens = _under_mask(attention_mask).tokens(result)
    return _under_mask(original_attention_mask).restore(tokens)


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
    """This rank's [1, T/cp, ...] rows, the `PackedSeqParams`, and the positions."""
    zigzag = _is_zigzag(cp_layout)
    ragged = Ragged.of(input_ids, None)
    extra_params: dict[str, Any] = {}
    if local_cp_size is None:
        cp = _context_parallel()
    else:
        group = _mpu().get_dynamic_data_context_parallel_groups(group_size=local_cp_size)
        cp = _Ranks(local_cp_size, dist.get_rank(group=group), group)
        extra_params = {"local_cp_size": local_cp_size, "cp_group": group}
    extra_params |= _partition_mode(cp_layout, cp.size)

    bounds = thd_bounds(
        ragged.lengths,
        _tp(),
        cp.size,
        use_fp8_padding,
        zigzag,
        min_local_rows,
        pad_to_length_bucket,
    )
    params = _params(bounds, input_ids.device, **extra_params)
    if not pre_process:
        return input_ids, params, None
    index = index_map(ragged.lengths, bounds, cp.size, zigzag)
    packed = Packed(input_ids, ragged, index, "thd", cp.rank)
    rows = rolled(packed, zigzag) if need_roll else packed.input_ids
    return rows, params, _thd_positions(packed, zigzag, need_roll)


def postprocess_thd_engine(
    output: Tensor,
    packed_seq_params: Any,
    input_ids: Tensor,
    batch_size: int,
    post_process: bool = True,
    local_cp_size: int | None = None,
    cp_layout: str = "zigzag",
) -> Tensor:
    """A jagged tensor like `input_ids`, from this rank's packed rows."""
    zigzag = _is_zigzag(cp_layout)
    if not post_process:
        return output
    if local_cp_size is None:
        cp = _context_parallel()
    else:
        group = packed_seq_params.cp_group
        cp = _Ranks(local_cp_size, dist.get_rank(group=group), group)
    return _unpack_thd(output, Ragged.of(input_ids, None), packed_seq_params, cp, zigzag)


def preprocess_bshd_engine(
    input_ids: Tensor,
    pre_process: bool = True,
    need_roll: bool = False,
    use_fp8_padding: bool = False,
    forced_max_seqlen: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's [B, S/cp, ...] rows, their mask, and their positions."""
    ragged = Ragged.of(input_ids, None)
    cp = _context_parallel()
    count = len(ragged.lengths)
    longest = int(ragged.lengths.max())
    least_width = longest if forced_max_seqlen is None else forced_max_seqlen
    width = bshd_width(least_width, count, _tp(), cp.size, use_fp8_padding)
    if width < longest:
        raise InputError(
            f"forced_max_seqlen={forced_max_seqlen} cannot hold a sample of {longest} tokens"
        )
    index = index_map(ragged.lengths, np.arange(count + 1) * width, cp.size)
    packed = Packed(input_ids, ragged, index, "bshd", cp.rank)
    # The first sample's rows are its positions, and verl numbers padding too.
    positions = upload(index.shards[cp.rank, : width // cp.size], packed.device)
    rows = rolled(packed) if need_roll else packed.input_ids
    return rows, ~packed.padding_mask, positions.expand(packed.shape)


def postprocess_bshd_engine(
    output: Tensor, attention_mask: Tensor, post_process: bool = True
) -> Tensor:
    """A jagged tensor, from this rank's rows and their mask."""
    if not post_process:
        return output
    if output.shape[:2] != attention_mask.shape:
        raise InputError(
            f"output has shape {tuple(output.shape)}, "
            f"but the mask has {tuple(attention_mask.shape)}"
        )
    cp = _context_parallel()
    token_counts = attention_mask.bool().sum(1)
    if cp.size > 1:
        token_counts = torch.stack(all_gather(token_counts, cp.group, cp.rank, cp.size)).sum(0)
    lengths = token_counts.cpu().numpy()
    jagged = Ragged(lengths, offsets=upload(boundaries(lengths), output.device))
    if cp.size == 1:
        return jagged.restore(Ragged.of(output, attention_mask).tokens(output))
    width = output.shape[1] * cp.size
    index = index_map(lengths, np.arange(len(lengths) + 1) * width, cp.size)
    return _unpack(output, jagged, index, cp)


class _Ranks(NamedTuple):
    """The context-parallel ranks of a micro-batch. Dynamic CP chooses them for each."""

    size: int
    rank: int
    group: Any


def _mpu() -> Any:
    from megatron.core import parallel_state

    return parallel_state


def _tp() -> int:
    return _mpu().get_tensor_model_parallel_world_size()


def _context_parallel() -> _Ranks:
    mpu = _mpu()
    size = mpu.get_context_parallel_world_size()
    group = mpu.get_context_parallel_group() if size > 1 else None
    return _Ranks(size, mpu.get_context_parallel_rank(), group)


def _under_mask(attention_mask: Tensor) -> Ragged:
    return Ragged.of(attention_mask, attention_mask)


def _is_zigzag(cp_layout: str) -> bool:
    if cp_layout not in ("zigzag", "contiguous"):
        raise InputError(f"Unsupported context parallel layout: {cp_layout}")
    return cp_layout == "zigzag"


def _params(bounds: Ints, device: torch.device, **extra: Any) -> Any:
    from megatron.core.packed_seq_params import PackedSeqParams

    return PackedSeqParams(qkv_format="thd", **thd_fields(bounds, device), **extra)


def _partition_mode(cp_layout: str, cp: int) -> dict[str, str]:
    """verl passes this field on to the builds of Megatron that have it."""
    from megatron.core.packed_seq_params import PackedSeqParams

    accepted = inspect.signature(PackedSeqParams).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    if takes_any or "cp_partition_mode" in accepted:
        return {"cp_partition_mode": cp_layout}
    if cp_layout == "contiguous" and cp > 1:
        raise InputError(
            "cp_layout='contiguous' needs a megatron-core with PackedSeqParams.cp_partition_mode"
        )
    return {}


def _thd_positions(packed: Packed, zigzag: bool, roll: bool) -> Tensor:
    index = packed.index
    if zigzag and index.cp > 1:
        return upload(zigzag_positions(index, packed.cp_rank, roll), packed.device)[None]
    if not roll:
        return packed.position_ids
    positions = upload(index.positions, packed.device)
    return rolled(Packed(positions, Ragged(index.lengths), index, "thd", packed.cp_rank), zigzag)


def _unpack_thd(
    output: Tensor, ragged: Ragged, params: Any, cp: _Ranks, zigzag: bool = True
) -> Tensor:
    bounds = params.cu_seqlens_q_padded.cpu().numpy().astype(np.int64)
    return _unpack(output, ragged, index_map(ragged.lengths, bounds, cp.size, zigzag), cp)


def _unpack(output: Tensor, ragged: Ragged, index: IndexMap, cp: _Ranks) -> Tensor:
    if cp.size > 1:
        output = torch.cat(all_gather(output, cp.group, cp.rank, cp.size))
    tokens = output.flatten(0, 1).index_select(0, upload(index.places, output.device))
    return ragged.restore(tokens)
