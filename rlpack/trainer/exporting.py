"""Turn a run's checkpoint into a Hugging Face folder, in one process."""

from pathlib import Path

import torch

from rlpack.actor import checkpoint, families
from rlpack.actor.actor import Actor
from rlpack.trainer.folder import RunFolder


def export_run(run: Path, target: Path, format: str = "bf16", step: int | None = None) -> None:
    """`run` is an output folder or one of its checkpoints. `format` is bf16, fp32, or one of rlpack.quant's."""
    if (run / "state.json").is_file():
        run, step = run.resolve().parents[1], int(run.resolve().name.removeprefix("step_"))
    folder = RunFolder(run)
    if not (steps := folder.steps()) or step not in (None, *steps):
        raise ValueError(
            f"{run} has no checkpoint{f' of step {step}, only {steps}' if steps else ''}"
        )
    if target.exists() and any(target.iterdir()):
        raise ValueError(f"{target} is not empty")
    actor = Actor(families.read_config(folder.model), backend="torch")
    actor.folder = folder.model
    checkpoint.load(folder.checkpoint(step or steps[-1]) / "actor", actor)
    quantization = None if format in ("bf16", "fp32") else format
    actor.save_pretrained(
        target, quantization, dtype=torch.float32 if format == "fp32" else torch.bfloat16
    )
