"""A run keeps what it has learned when anything fails. On real Ray."""

import signal

import pytest

from tests.trainer.runs import Run, trace, train, workers

SMALL = ["rollout.prompts=4", "trainer.steps=6"]
SAMPLES_IN_A_STEP = 16

FAILING_REWARD = f"""
import os
from rlpack.trainer import tiny

calls = 0

def reward(prompt, response, answer):
    global calls
    calls += 1
    if calls > 3 * {SAMPLES_IN_A_STEP} and "FAIL" in os.environ:
        raise KeyError("a typing mistake")
    return tiny.reward(prompt, response, answer)
"""

# It fails on one rank alone, which leaves the other waiting in a collective.
FAILING_OBJECTIVE = """
import sys
import torch
import rlpack
from beside import gain

class Failing(rlpack.TokenObjective):
    fields = ("weights", "advantages")

    def evaluate(self, log_probs, entropy, weights, advantages):
        if torch.distributed.is_initialized() and torch.distributed.get_rank() == 1:
            sys.calls = getattr(sys, "calls", 0) + 1
            if sys.calls == 3:
                raise torch.OutOfMemoryError("tried to allocate 2 TiB")
        return rlpack.Terms(-weights * gain(advantages, log_probs))
"""


def saved_steps(run):
    return [path.name for path in (run.folder / "checkpoints").iterdir()]


def test_a_reward_that_raises_costs_no_finished_step(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(FAILING_REWARD)
    settings = [*SMALL, f"reward.function={tmp_path}/mine.py:reward"]
    straight = train(tmp_path / "straight", *settings)
    monkeypatch.setenv("FAIL", "1")
    with Run(tmp_path / "run", *settings) as run:
        run.finish(code=1)
    assert "a typing mistake" in run.log.read_text() and saved_steps(run) == ["step_3"]
    monkeypatch.delenv("FAIL")
    assert trace(train(run.folder, *settings)) == trace(straight)


def test_an_error_in_a_worker_is_reported_once_with_its_traceback_and_the_run_is_saved(tmp_path):
    (tmp_path / "mine.py").write_text(FAILING_OBJECTIVE)
    (tmp_path / "beside.py").write_text("def gain(a, b): return a * b")
    settings = [*SMALL, "parallel.tp=2", f"algorithm.objective={tmp_path}/mine.py:Failing"]
    with Run(tmp_path / "run", *settings) as run:
        run.finish(code=1)
    log = run.log.read_text()
    assert log.count("OutOfMemoryError: tried to allocate") == 1 and "restarting" not in log
    assert 'mine.py", line 14, in evaluate' in log
    assert saved_steps(run) == ["step_2"]


def test_a_closed_terminal_saves_the_run_and_equal_rewards_are_warned_of(tmp_path):
    (tmp_path / "mine.py").write_text("def reward(*_): return 1")
    settings = [
        "rollout.prompts=4",
        "trainer.steps=1000",
        f"reward.function={tmp_path}/mine.py:reward",
    ]
    with Run(tmp_path / "run", *settings) as run:
        run.until(lambda: len(run.metrics) >= 4)
        run.signal_group(signal.SIGHUP)
        run.until(lambda: "stopping" in run.log.read_text())
        run.signal_group(signal.SIGHUP)  # the shell and the kernel each send one
        steps = len(run.finish())
    assert saved_steps(run) == [f"step_{steps}"]
    assert run.log.read_text().count("there is nothing to learn from") == 1


@pytest.mark.slow
def test_a_lost_rollout_worker_costs_no_finished_step(tmp_path):
    with Run(tmp_path / "run", "rollout.workers=1", "trainer.steps=12") as run:
        run.until(lambda: len(run.metrics) >= 3)
        smallest = min(workers(run.family()), key=lambda process: process.memory_info().rss)
        smallest.kill()
        assert [line["step"] for line in run.finish()] == list(range(1, 13))
    assert "restarting after step" in run.log.read_text()
    assert "restarting after step 0" not in run.log.read_text()
