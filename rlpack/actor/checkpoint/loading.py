"""Load a checkpoint into a model and its optimizer, on any parallel layout."""

from pathlib import Path

import torch

from rlpack.actor import mapping
from rlpack.actor.checkpoint import scaling
from rlpack.actor.checkpoint.opening import open_checkpoint
from rlpack.actor.checkpoint.stored import MOMENTS, WEIGHTS
from rlpack.actor.optimizer import Optimizer
from rlpack.actor.packed_model import PackedModel


def load(
    folder: Path, model: PackedModel, optimizer: Optimizer | None = None, *, verified: bool = False
) -> None:
    """Give a model its weights, and its optimizer its state. It needs no collective.

    Args:
        folder: What `save` wrote, on any layout.
        model: Of the same config.
        optimizer: The model's.
        verified: Whether the checksums were just checked, so that not every rank reads every file.

    Raises:
        CheckpointError: A file is missing, damaged or unsafe. Nothing has changed then.
    """
    stored = open_checkpoint(folder, model.config)
    if not verified:
        stored.verify()
    model.fill_weights(stored.tensors())
    scaling.restore(model.chunks, stored.scaling_files())
    if optimizer is None:
        return

    layouts = model.layouts()
    for kind in (WEIGHTS, *MOMENTS):
        tensors = stored.tensors(kind)
        for owned in optimizer.owned:
            layout = layouts[owned.parameter]
            fused = torch.empty(owned.parameter.shape)
            for name in layout.names:
                mapping.fill(mapping.Shard(name, layout, fused), tensors)
            target = owned.master if kind == WEIGHTS else owned.state[kind]
            target.detach().copy_(fused.view(-1)[owned.span])
    optimizer.count_from(stored.updates)
