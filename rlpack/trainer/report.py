"""What a run shows: a progress bar, metrics.jsonl, saved rollouts, logs and a plot."""

import dataclasses
import gc
import json
import logging
import os
import textwrap
from pathlib import Path
from typing import Any

import xxhash
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from rlpack.integrity import write_whole
from rlpack.trainer import saved_rollouts
from rlpack.trainer.collecting import Group
from rlpack.trainer.folder import METRICS, RunFolder
from rlpack.trainer.progress import TIME_PREFIX, Line, plot
from rlpack.trainer.schema import Config

log = logging.getLogger("rlpack")

MIB = 2**20
MOST_TEXT = 2**15  # characters of a step's episodes in TensorBoard
CODE_BLOCK = "    "  # TensorBoard reads text as Markdown, in which this indent means "as it is"


class Report:
    """Opening it forgets the steps after `done`, which are about to run again."""

    def __init__(self, folder: Path, done: int, config: Config) -> None:
        self.folder = folder
        self._rollout_bytes = int(config.trainer.rollouts_mib * MIB)
        saved_rollouts.forget_after(folder, done)
        self._wandb = _wandb_run(folder, config) if config.trainer.wandb_project else None
        self.file = folder / METRICS
        kept = [json.dumps(line) + "\n" for line in self._read() if line["step"] <= done]
        write_whole(self.file, "".join(kept))
        self.board = SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1)
        self.bar = tqdm(initial=done, total=config.trainer.steps, unit="step", dynamic_ncols=True)

    def add(self, metrics: Line, groups: list[Group]) -> None:
        """Record a finished step, and the episodes that it played."""
        step = metrics["step"]
        with self.file.open("a") as file:
            print(json.dumps(metrics), file=file, flush=True)
            os.fsync(file.fileno())
        for name, value in metrics.items():
            if name != "step" and value is not None:
                self.board.add_scalar(name.replace(TIME_PREFIX, "time/"), value, step)
        if self._wandb is not None:
            self._wandb.log(metrics)
        saved_rollouts.save(self.folder, step, groups, self._rollout_bytes)
        text = saved_rollouts.best_and_worst(list(saved_rollouts.records(0, groups[0])))
        self.board.add_text("episodes", textwrap.indent(text[:MOST_TEXT], CODE_BLOCK), step)
        self.bar.set_postfix(reward=f"{metrics['reward_mean']:.3f}", refresh=False)
        self.bar.update()

    def plot(self) -> None:
        """Draw progress.png from all steps so far."""
        plot(self._read(), self.folder / "progress.png")
        gc.collect()  # a figure is a few megabytes of reference cycles

    def close(self) -> None:
        self.bar.close()
        self.board.close()
        if self._wandb is not None:
            self._wandb.finish()

    def _read(self) -> list[Line]:
        texts = self.file.read_bytes().splitlines() if self.file.exists() else []
        lines = []
        for number, text in enumerate(texts, 1):
            try:
                lines.append(json.loads(text))
            except ValueError:  # a crash tore it, which is no reason not to go on training
                log.warning(f"{self.file}, line {number} is damaged and is left out")
        return lines


def _wandb_run(folder: Path, config: Config) -> Any:
    """One for the folder, which a resumed run continues. It gets settings and numbers only."""
    import wandb

    began = RunFolder(folder).read_record()["identity"]["began"]
    run = wandb.init(
        project=config.trainer.wandb_project,
        name=folder.name,
        id=xxhash.xxh3_64_hexdigest(f"{folder.name} {began}".encode()),
        resume="allow",
        dir=str(folder),
        config=dataclasses.asdict(config),
        settings=wandb.Settings(console="off"),  # an error's message quotes prompts and responses
    )
    # Its own step cannot go back, as a run does to its last checkpoint.
    run.define_metric("*", step_metric="step")
    return run
