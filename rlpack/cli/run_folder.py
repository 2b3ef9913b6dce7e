"""What `rlpack inspect` says of a run's folder, beyond its packing."""

import json
from pathlib import Path
from statistics import fmean

from rlpack.errors import DataError
from rlpack.trainer.saved_rollouts import best_and_worst, saved_steps


def rollouts_of(run: Path, step: int | None) -> Path:
    """The file of one step, by default the newest.

    Raises:
        DataError: The run has not kept that step.
    """
    files = saved_steps(run)
    if not files:
        raise DataError(f"{run} is a folder, but not that of a run with saved rollouts")
    if step is not None and step not in files:
        raise DataError(f"{run} has the rollouts of steps {min(files)} to {max(files)}, not {step}")
    return files[max(files) if step is None else step]


def describe(file: Path) -> list[str]:
    """A step's rewards, and its best and its worst episode."""
    records = [json.loads(line) for line in file.read_bytes().splitlines()]
    episodes = [record for record in records if "turns" in record]
    reward = fmean(episode["reward"] for episode in episodes)
    truncated = fmean(episode["truncated"] for episode in episodes)
    summary = f"{len(episodes):,} episodes, mean reward {reward:.3f}, {truncated:.0%} cut short"
    return [f"{file.stem}: {summary}", "", best_and_worst(records), ""]
