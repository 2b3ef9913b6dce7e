"""A run from start to end: resume, step, save, and start over when a worker is lost."""

import contextlib
import logging
import os
import shutil
import tempfile
import threading
from collections import Counter
from pathlib import Path

from rlpack.errors import DivergenceError, RlpackError, WorkerLostError
from rlpack.rollout.engine import ServerOptions
from rlpack.rollout.names import KEY_VARIABLE
from rlpack.trainer import cluster
from rlpack.trainer.claim import claim_folder
from rlpack.trainer.config import rank_count
from rlpack.trainer.folder import RunFolder
from rlpack.trainer.objectives import send_code_along
from rlpack.trainer.report import Report
from rlpack.trainer.schema import TINY_MODELS, Config
from rlpack.trainer.setup import Setup
from rlpack.trainer.signals import stop_requests
from rlpack.trainer.step import NORM_METRICS, Step
from rlpack.trainer.worker import Assignment
from rlpack.trainer.workers import Workers

log = logging.getLogger("rlpack")

MAX_NON_FINITE_STEPS = 5
STEPS_WITHOUT_SIGNAL = 3  # in a row, before a warning


def train(config: Config) -> Path:
    """Run, or resume, until `trainer.steps` or a signal, and return the output folder.

    Raises:
        RlpackError: Of the type that names the cause. What was learned is saved first, wherever
            the workers still hold it.
    """
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="rlpack-"))
        setup = Setup(config, Path(scratch))
        folder = stack.enter_context(claim_folder(setup))
        done = folder.last_sound_step()
        if done >= config.trainer.steps:
            log.info(f"{folder.path} has already reached step {done}; raise trainer.steps to go on")
            return folder.path
        beginning = f"resuming after step {done}" if done else "starting"
        log.info(f"{beginning} in {folder.path}")

        slots = rank_count(config) + config.rollout.workers
        stack.enter_context(cluster.connect(config.ray.address, slots))
        send_code_along(setup.objective)
        stop = stack.enter_context(stop_requests())
        losses_after_step: Counter[int] = Counter()
        while done < config.trainer.steps:
            try:
                _Attempt(setup, folder, done, stop).run()
                break
            except WorkerLostError as error:
                done = folder.last_sound_step()
                losses_after_step[done] += 1
                if stop.is_set() or losses_after_step[done] > config.trainer.max_restarts:
                    message = f"{error}\nThe same command resumes after step {done}."
                    raise WorkerLostError(message) from error
                log.warning(f"{error}\nrestarting after step {done}")
        log.info(f"saved step {folder.steps()[-1]} in {folder.path}")
        return folder.path


class _Attempt:
    """The steps that one set of workers takes."""

    def __init__(self, setup: Setup, folder: RunFolder, done: int, stop: threading.Event) -> None:
        self.setup = setup
        self.trainer = setup.config.trainer
        self.folder = folder
        self.stop = stop
        self.finished = done
        """The last step whose updates are all in the weights."""
        self.last_save = done
        """The last step that a save was tried for."""
        self.non_finite_steps = 0
        self.steps_without_signal = 0

    def run(self) -> None:
        is_tiny = self.setup.config.model.name in TINY_MODELS
        assignment = Assignment(
            config=self.setup.config,
            description=self.folder.model,
            weights=self.folder.model if is_tiny else self.setup.folder,
            needs_reference="reference_log_probs" in self.setup.objective.fields,
            server=self._server_options(),
        )
        with contextlib.ExitStack() as stack:
            self.workers = stack.enter_context(contextlib.closing(Workers(assignment)))
            self.workers.start(self.folder.checkpoint(self.finished) if self.finished else None)
            report = Report(self.folder.path, self.finished, self.setup.config)
            self.report = stack.enter_context(contextlib.closing(report))

            first = self.finished + 1
            for number in range(first, self.trainer.steps + 1):
                step = Step(self.setup, self.workers, number)
                try:
                    self._take(step, is_first=number == first)
                except Exception:
                    self._rescue(step)
                    raise
                if self.stop.is_set() and self.last_save == number:
                    return

    def _server_options(self) -> ServerOptions:
        rollout = self.setup.config.rollout
        # A worker may have another working directory. A link stays one, as a venv's Python is.
        python = rollout.server_python and shutil.which(rollout.server_python)
        return ServerOptions(
            addresses=rollout.servers,
            key=os.environ.get(KEY_VARIABLE),
            python=os.path.abspath(python) if python else rollout.server_python,
            arguments=rollout.server_args,
            shares_device=not rollout.workers,
            run_folder=self.folder.path,
            timeout=self.trainer.timeout_seconds,
        )

    def _take(self, step: Step, is_first: bool) -> None:
        trainer = self.trainer
        is_last = step.number == trainer.steps
        if is_first:
            step.sync()
        if self.setup.held_out and step.number == 1:
            step.evaluate("eval_reward_before")
        step.train()
        self.finished = step.number
        try:
            step.sync()
            if self.setup.held_out and (is_last or step.number % trainer.eval_every == 0):
                step.evaluate("eval_reward")
        finally:
            self.report.add(step.metrics(), step.groups)
        self._watch(step)

        is_due = trainer.save_every > 0 and step.number % trainer.save_every == 0
        if is_due or is_last or self.stop.is_set():
            self._save()
            self.report.plot()

    def _watch(self, step: Step) -> None:
        """Speak up when steps teach nothing."""
        self.steps_without_signal = 0 if step.has_signal else self.steps_without_signal + 1
        if self.steps_without_signal == STEPS_WITHOUT_SIGNAL:
            log.warning(
                f"\nfor {STEPS_WITHOUT_SIGNAL} steps, every response has had the same reward as "
                "those that it is compared with, so there is nothing to learn from. Check the "
                "reward function, the answers and rollout.max_new_tokens"
            )

        metrics = step.metrics()
        non_finite = [name for name in NORM_METRICS.values() if metrics.get(name, 0) is None]
        self.non_finite_steps = self.non_finite_steps + 1 if non_finite else 0
        if non_finite:
            log.warning(
                f"\nstep {step.number}: {non_finite[0]} is not finite, so that update was left out"
            )
        if self.non_finite_steps == MAX_NON_FINITE_STEPS:
            raise DivergenceError(
                f"{MAX_NON_FINITE_STEPS} steps in a row had a gradient that is not finite"
            )

    def _save(self) -> None:
        self.last_save = self.finished
        self.folder.save(self.finished, self.workers.save, self.trainer.keep)

    def _rescue(self, failed: Step) -> None:
        """Save the last finished step, if the ranks still hold it."""
        if self.finished == self.last_save:
            return
        if not self.workers.can_save or not self.workers.ranks_answer():
            return
        log.warning(f"\nstep {failed.number} failed; saving step {self.finished} first")
        try:
            self._save()
        except RlpackError as error:
            log.warning(f"\nstep {self.finished} could not be saved: {error}")
            return
        log.warning(f"saved step {self.finished} in {self.folder.path}")
        if failed.number > self.finished and failed.updates:
            log.warning(
                f"it also holds the first {failed.updates} updates of step {failed.number}, "
                "so a resumed run will differ a little from one that never stopped"
            )
