"""Open a checkpoint of any format, without loading Megatron."""

from pathlib import Path
from typing import Any

from rlpack.actor.checkpoint import format_1
from rlpack.actor.checkpoint.stored import Stored, StoredRanges


def open_checkpoint(folder: Path, config: Any) -> Stored:
    """The checkpoint in `folder`, of a model with this Hugging Face config. No tensor is read.

    Raises:
        CheckpointError: Its lists are missing, damaged or unsafe.
    """
    if any(folder.glob("*.distcp")):
        return format_1.StoredFormat1(folder, config)
    return StoredRanges(folder)
