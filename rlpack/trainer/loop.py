"""A run from start to end: resume, step, save, and start over when a worker is lost."""

import contextlib
import logging
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlpack.trainer import cluster
from rlpack.trainer.config import rank_count
from rlpack.trainer.folder import RunFolder, default_path
from rlpack.trainer.report import Report
from rlpack.trainer.schema import TINY, Config
from rlpack.trainer.setup import Setup
from rlpack.trainer.step import Step
from rlpack.trainer.team import Team

log = logging.getLogger("rlpack")
MAX_NON_FINITE_STEPS = 5


def train(config: Config) -> Path:
    """Run, or resume, until `trainer.steps` or a signal. Returns the output folder."""
    with contextlib.ExitStack() as stack:
        setup = Setup(
            config, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlpack-")))
        )
        digest = setup.data_digest()
        folder = RunFolder(Path(config.trainer.output_dir or default_path(config, digest)))
        stack.enter_context(folder.claim(config, digest, setup.folder))
        if (done := _done(folder)) >= config.trainer.steps:
            log.info(f"{folder.path} has already reached step {done}; raise trainer.steps to go on")
            return folder.path
        log.info(f"{f'resuming after step {done}' if done else 'starting'} in {folder.path}")
        stack.enter_context(
            cluster.connect(config.ray.address, rank_count(config) + config.rollout.workers)
        )
        stop = stack.enter_context(_stop_on_signal())
        failures: list[int] = []
        while True:
            try:
                _attempt(setup, folder, stop)
                return folder.path
            except cluster.WorkerLost as error:
                failures.append(done := _done(folder))
                if stop.is_set() or failures.count(done) > config.trainer.max_restarts:
                    raise cluster.WorkerLost(
                        f"{error}\nThe same command resumes after step {done}."
                    ) from error
                log.warning(f"{error}\nrestarting after step {done}")


def _done(folder: RunFolder) -> int:
    return max(folder.steps(), default=0)


@contextlib.contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    stop = threading.Event()

    def handle(*_: Any) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        log.warning("\nstopping once this step is saved; signal again to stop at once")
        stop.set()

    numbers = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _attempt(setup: Setup, folder: RunFolder, stop: threading.Event) -> None:
    config, done, non_finite = setup.config, _done(folder), 0
    trainer, resume = config.trainer, folder.checkpoint(done) if done else None
    with contextlib.closing(Team(config)) as team:
        team.start(folder.model if config.model.name == TINY else setup.folder, resume)
        with contextlib.closing(Report(folder.path, done, trainer.steps)) as report:
            for number in range(done + 1, trainer.steps + 1):
                metrics = _step(Step(setup, team, number), first=number == done + 1)
                report.add(metrics)
                if bad := [
                    name
                    for name in ("grad_norm", "critic_grad_norm")
                    if metrics.get(name, 0) is None
                ]:
                    log.warning(
                        f"\nstep {number}: {bad[0]} is not finite, so that update was left out"
                    )
                if (non_finite := non_finite + 1 if bad else 0) == MAX_NON_FINITE_STEPS:
                    raise ValueError(
                        f"{non_finite} steps in a row had a gradient that is not finite"
                    )
                stopping = stop.is_set()
                if (
                    stopping
                    or number == trainer.steps
                    or (trainer.save_every and number % trainer.save_every == 0)
                ):
                    state = {"seed": config.seed, "prompts_dealt": number * config.rollout.prompts}
                    folder.save(number, lambda path: team.call("save", path), state, trainer.keep)
                    report.plot()
                    if stop.is_set():
                        break
    log.info(f"saved step {_done(folder)} in {folder.path}")


def _step(step: Step, first: bool) -> dict[str, Any]:
    trainer, held_out = step.config.trainer, step.setup.held_out
    if first:
        step.sync()
    if held_out and step.number == 1:
        step.evaluate("eval_reward_before")
    step.train()
    step.sync()
    if held_out and (step.number % trainer.eval_every == 0 or step.number == trainer.steps):
        step.evaluate("eval_reward")
    return step.metrics()
