"""progress.png: a run at a glance."""

from pathlib import Path
from typing import Any

TIME_PREFIX = "time_"
Line = dict[str, Any]
"""Of metrics.jsonl."""


def plot(lines: list[Line], path: Path) -> None:
    """Draw the reward, KL, entropy and length, then truncation and the time in each phase."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 6), layout="constrained")
    panels = figure.subplots(2, 3).ravel()
    reward, kl, entropy, length, truncated, times = panels
    _plot_rewards(reward, lines)
    if any("kl" in line for line in lines):
        _plot_metric(kl, lines, "kl", "KL to the starting model")
    else:  # such a run has no copy of that model
        _plot_metric(kl, lines, "rollout_kl", "KL from the rollout to the actor")
    _plot_metric(entropy, lines, "entropy", "Entropy")
    _plot_metric(length, lines, "response_length", "Tokens written in an episode")
    _plot_metric(truncated, lines, "truncated_share", "Share that was cut short")
    _plot_times(times, lines)
    for axes in panels:
        axes.set_xlabel("step")
        axes.xaxis.get_major_locator().set_params(integer=True)
    figure.savefig(path, dpi=100)


def _plot_metric(axes: Any, lines: list[Line], name: str, title: str) -> None:
    values = {line["step"]: line[name] for line in lines if line.get(name) is not None}
    axes.plot(list(values), list(values.values()), ".-", markersize=3)
    axes.set_title(title)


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
