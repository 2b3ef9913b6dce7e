"""Write this rank's part of a checkpoint."""

import dataclasses
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from rlpack.actor.checkpoint import scaling
from rlpack.actor.checkpoint.stored import CONSTANTS, MOMENTS, WEIGHTS, Range, index_name
from rlpack.actor.compat.optimizer import OwnedRange
from rlpack.actor.optimizer import Optimizer
from rlpack.actor.packed_model import PackedModel
from rlpack.errors import CheckpointError
from rlpack.integrity import file_checksum, flush, write_sealed

# On a GPU, this much is copied to the host at a time. On a CPU nothing is copied.
FILE_BYTES = 256 * 2**20


def save(folder: Path, model: PackedModel, optimizer: Optimizer) -> None:
    """Write this rank's files. The checkpoint is whole once every rank has returned.

    Raises:
        CheckpointError: A file cannot be written.
    """
    if not all(parameter.requires_grad for parameter in model.parameters()):
        raise CheckpointError("a checkpoint holds what is trained, and this model has frozen parts")
    rank = dist.get_rank()
    optimizer.take_changed_weights()
    ranges: list[Range] = []
    checksums = {}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The checksum is taken while the disk is busy, so it adds next to no time.
        with ThreadPoolExecutor(max_workers=1) as background:
            for name, tensors in _files(model, optimizer, ranges):
                save_file({key: tensor.cpu() for key, tensor in tensors.items()}, folder / name)
                checksums[name] = background.submit(file_checksum, folder / name)
                flush(folder / name)
        index = {
            "ranks": dist.get_world_size(),
            "updates": optimizer.updates,
            "dtype": str(model.options.dtype).removeprefix("torch."),
            "ranges": [dataclasses.asdict(stored) for stored in ranges],
            "files": {name: checksum.result() for name, checksum in checksums.items()},
        }
        write_sealed(folder / index_name(rank), index)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot write {folder}: {error}") from error


def _files(
    model: PackedModel, optimizer: Optimizer, ranges: list[Range]
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each file's name and tensors. What they hold is added to `ranges`."""
    rank = dist.get_rank()
    tp_group = model.model.pg_collection.tp
    layouts = model.layouts()
    for number, group in enumerate(_in_groups(_ranges_to_store(model, optimizer))):
        file = f"rank_{rank}_{number}.safetensors"
        tensors = {}
        for owned in group:
            layout = layouts[owned.parameter]
            stored = Range(
                file=file,
                key=layout.names[0],
                layout=layout,
                shape=tuple(owned.parameter.shape),
                part=0 if layout.split_axis is None else tp_group.rank(),
                start=owned.span.start,
            )
            ranges.append(stored)
            tensors[stored.tensor_name(WEIGHTS)] = owned.master.detach()
            for moment in MOMENTS:
                tensors[stored.tensor_name(moment)] = owned.state[moment]
        yield file, tensors

    history = scaling.history(model.chunks)
    if history:
        yield scaling.file_name(rank), history
    if rank == 0 and model.constants.all:
        yield CONSTANTS, model.constants.all


def _ranges_to_store(model: PackedModel, optimizer: Optimizer) -> Iterator[OwnedRange]:
    """Of the ranks that update the same values, only one stores them."""
    groups = model.model.pg_collection
    layouts = model.layouts()
    embedding = model.family.names.embedding
    for owned in optimizer.owned:
        layout = layouts[owned.parameter]
        is_tp_copy = layout.split_axis is None and groups.tp.rank() > 0
        is_tied_copy = layout.names == (embedding,) and groups.pp.rank() > 0
        if not is_tp_copy and not is_tied_copy:
            yield owned


def _in_groups(ranges: Iterator[OwnedRange]) -> Iterator[list[OwnedRange]]:
    group: list[OwnedRange] = []
    size = 0
    for owned in ranges:
        group.append(owned)
        size += owned.master.nbytes * (1 + len(MOMENTS))
        if size >= FILE_BYTES:
            yield group
            group = []
            size = 0
    if group:
        yield group
