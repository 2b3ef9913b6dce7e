"""From a run's settings to the options of its models."""

import dataclasses

import torch

from rlpack.actor.options import ModelOptions
from rlpack.actor.parallel import Parallel
from rlpack.errors import SettingError
from rlpack.ops.chunks import ChunkTable
from rlpack.trainer.schema import ChunkSettings, Config


def model_options(config: Config) -> ModelOptions:
    """The options on this machine, whose device decides what `model.dtype=auto` means."""
    model = config.model
    dtype = model.dtype
    if dtype == "auto":
        dtype = "bfloat16" if torch.cuda.is_available() else "float32"
    axes = dataclasses.asdict(config.parallel)
    del axes["dp"]  # a model takes whatever ranks are left over
    return ModelOptions(
        **dataclasses.asdict(config.packing),
        dtype=getattr(torch, dtype),
        parallel=Parallel(**axes),
        fp8=model.fp8,
        backend=model.backend,
        recompute=model.recompute,
        head_chunks=_chunk_table("model.head_chunks", model.head_chunks),
        expert_chunks=_chunk_table("model.expert_chunks", model.expert_chunks),
    )


def _chunk_table(key: str, settings: ChunkSettings) -> ChunkTable | None:
    if not settings.boundaries and not settings.chunks:
        return None
    try:
        return ChunkTable(settings.boundaries, settings.chunks)
    except ValueError as error:
        raise SettingError(f"{key}: {error}") from None
