"""Turn a run's checkpoint into a Hugging Face folder, in one process."""

from pathlib import Path

import torch

import rlpack
from rlpack.actor.checkpoint.opening import open_checkpoint
from rlpack.errors import CheckpointError, RunFolderError
from rlpack.models import hub
from rlpack.trainer.folder import STATE, RunFolder

PLAIN_FORMATS = {"bf16": torch.bfloat16, "fp32": torch.float32}


def export_run(run: Path, target: Path, format: str | None = None, step: int | None = None) -> None:
    """Write a run's actor for transformers and servers to load.

    Args:
        run: An output folder, or one of its checkpoints.
        target: A new or empty folder.
        format: `bf16`, `fp32`, or one of `Actor.save_pretrained`'s, which keep the rest in bf16.
            None keeps the dtype that the run computed in. Anything narrower can round most of a
            short training away.
        step: By default the last that has a checkpoint.

    Raises:
        RunFolderError: The step has no checkpoint, or the target is not empty.
        CheckpointError: A file of the run is damaged or unsafe.
    """
    if (run / STATE).is_file():
        checkpoint = run.resolve()
        run = checkpoint.parents[1]
        step = int(checkpoint.name.removeprefix("step_"))
    folder = RunFolder(run)
    steps = folder.steps()
    if not steps:
        raise RunFolderError(f"{run} has no checkpoint")
    if step not in (None, *steps):
        raise RunFolderError(f"{run} has no checkpoint of step {step}, only {steps}")
    if target.exists() and any(target.iterdir()):
        raise RunFolderError(f"{target} is not empty")

    step = step or steps[-1]
    folder.verify_model()
    try:
        folder.verify(step)
    except CheckpointError as error:
        raise CheckpointError(f"{error}. The run has steps {steps}; choose with --step") from error
    config = hub.read_config(folder.model)
    stored = open_checkpoint(folder.checkpoint(step) / "actor", config)
    actor = rlpack.Actor(config, backend="torch")
    actor.fill_weights(stored.tensors())
    actor.folder = folder.model

    if format is None:
        actor.save_pretrained(target, dtype=stored.dtype)
    elif format in PLAIN_FORMATS:
        actor.save_pretrained(target, dtype=PLAIN_FORMATS[format])
    else:
        actor.save_pretrained(target, format, dtype=torch.bfloat16)
