"""What a run shows: a progress bar, metrics.jsonl, TensorBoard logs and a plot."""

import gc
import json
import logging
import os
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from rlpack.integrity import write_whole
from rlpack.trainer.folder import METRICS

log = logging.getLogger("rlpack")

TIME_PREFIX = "time_"
Line = dict[str, Any]


class Report:
    """Opening it forgets the steps after `done`, which are about to run again."""

    def __init__(self, folder: Path, done: int, steps: int) -> None:
        self.folder = folder
        self.file = folder / METRICS
        kept = [json.dumps(line) + "\n" for line in self._read() if line["step"] <= done]
        write_whole(self.file, "".join(kept))
        self.board = SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1)
        self.bar = tqdm(initial=done, total=steps, unit="step", dynamic_ncols=True)

    def add(self, metrics: Line) -> None:
        """Record a finished step."""
        with self.file.open("a") as file:
            print(json.dumps(metrics), file=file, flush=True)
            os.fsync(file.fileno())
        for name, value in metrics.items():
            if name != "step" and value is not None:
                self.board.add_scalar(name.replace(TIME_PREFIX, "time/"), value, metrics["step"])
        self.bar.set_postfix(reward=f"{metrics['reward_mean']:.3f}", refresh=False)
        self.bar.update()

    def plot(self) -> None:
        """Draw progress.png from all steps so far."""
        plot(self._read(), self.folder / "progress.png")
        gc.collect()  # a figure is a few megabytes of reference cycles

    def close(self) -> None:
        self.bar.close()
        self.board.close()

    def _read(self) -> list[Line]:
        texts = self.file.read_bytes().splitlines() if self.file.exists() else []
        lines = []
        for number, text in enumerate(texts, 1):
            try:
                lines.append(json.loads(text))
            except ValueError:  # a crash tore it, which is no reason not to go on training
                log.warning(f"{self.file}, line {number} is damaged and is left out")
        return lines


def plot(lines: list[Line], path: Path) -> None:
    """Draw the reward, and the time in each phase."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    reward_axes, time_axes = figure.subplots(1, 2)
    _plot_rewards(reward_axes, lines)
    _plot_times(time_axes, lines)
    for axes in (reward_axes, time_axes):
        axes.set_xlabel("step")
        axes.xaxis.get_major_locator().set_params(integer=True)
    figure.savefig(path, dpi=110)


def _plot_rewards(axes: Any, lines: list[Line]) -> None:
    steps = [line["step"] for line in lines]
    rewards = [line["reward_mean"] for line in lines]
    axes.plot(steps, rewards, ".-", markersize=3, label="training, sampled")
    held_out = {}
    for line in lines:
        if "eval_reward_before" in line:
            held_out[0] = line["eval_reward_before"]
        if "eval_reward" in line:
            held_out[line["step"]] = line["eval_reward"]
    if held_out:
        axes.plot(list(held_out), list(held_out.values()), "o-", label="held out, greedy")
    axes.set_title("Mean reward")
    axes.legend()


def _plot_times(axes: Any, lines: list[Line]) -> None:
    names = dict.fromkeys(name for line in lines for name in line)
    phases = [name for name in names if name.startswith(TIME_PREFIX)]
    steps = [line["step"] for line in lines]
    seconds = [[line.get(phase, 0) for line in lines] for phase in phases]
    labels = [phase.removeprefix(TIME_PREFIX) for phase in phases]
    axes.stackplot(steps, seconds, labels=labels, step="mid")
    axes.set_title("Seconds in each phase")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
