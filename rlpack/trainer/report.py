"""What a run shows: a progress bar, metrics.jsonl, TensorBoard logs and a plot."""

import gc
import json
import os
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from rlpack.trainer.folder import write_whole


class Report:
    def __init__(self, folder: Path, done: int, steps: int) -> None:
        """Forget the steps after `done`, which are about to run again."""
        self.folder, self.file = folder, folder / "metrics.jsonl"
        lines = self.file.read_text().splitlines(keepends=True) if self.file.exists() else []
        if len(lines) != done:
            write_whole(
                self.file,
                "".join(x for x in lines if x.endswith("\n") and json.loads(x)["step"] <= done),
            )
        self.board = SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1)
        self.bar = tqdm(initial=done, total=steps, unit="step", dynamic_ncols=True)

    def add(self, metrics: dict[str, Any]) -> None:
        with self.file.open("a") as file:
            print(json.dumps(metrics), file=file, flush=True)
            os.fsync(file.fileno())
        for name, value in metrics.items():
            if name != "step" and value is not None:
                self.board.add_scalar(name.replace("time_", "time/"), value, metrics["step"])
        self.bar.set_postfix(reward=f"{metrics['reward_mean']:.3f}", refresh=False)
        self.bar.update()

    def plot(self) -> None:
        if self.file.exists() and (
            rows := [json.loads(line) for line in self.file.read_text().splitlines()]
        ):
            plot(rows, self.folder / "progress.png")
            gc.collect()  # a figure is a few megabytes of reference cycles

    def close(self) -> None:
        self.bar.close()
        self.board.close()


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    reward, seconds = figure.subplots(1, 2)
    steps = [row["step"] for row in rows]
    reward.plot(
        steps, [row["reward_mean"] for row in rows], ".-", markersize=3, label="training, sampled"
    )
    held_out = [(0, row["eval_reward_before"]) for row in rows if "eval_reward_before" in row]
    held_out += [(row["step"], row["eval_reward"]) for row in rows if "eval_reward" in row]
    if held_out:
        reward.plot(*zip(*held_out, strict=True), "o-", label="held out, greedy")
    phases = list(dict.fromkeys(name for row in rows for name in row if name.startswith("time_")))
    times = [[row.get(phase, 0) for row in rows] for phase in phases]
    seconds.stackplot(
        steps, times, labels=[phase.removeprefix("time_") for phase in phases], step="mid"
    )
    for axes, title in (reward, "Mean reward"), (seconds, "Seconds in each phase"):
        axes.set(title=title, xlabel="step")
        axes.xaxis.get_major_locator().set_params(integer=True)
    reward.legend()
    seconds.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=110)
