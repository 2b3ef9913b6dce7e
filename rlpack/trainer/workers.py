"""A run's workers as one object, each of whose methods is a phase of a step.

The planner deals a mini-batch here, on the driver. A worker gets its share and nothing else.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from rlpack.errors import SettingError
from rlpack.ops.objective import MetricSums, Objective
from rlpack.ops.scoring import Scores
from rlpack.packing.batch import Batch
from rlpack.packing.planner import Plan
from rlpack.rl.episodes import Episodes
from rlpack.rollout.engine import Job, Sample, Sampling, by_group
from rlpack.rollout.transport import SENDER
from rlpack.trainer.cluster import is_local
from rlpack.trainer.config import rank_count
from rlpack.trainer.hosts import Call, Hosts, Remote
from rlpack.trainer.worker import Assignment, Meeting, Place, RolloutWorker, Share, TrainWorker

START_UP_SECONDS = 600  # at least; imports and loading do not shrink with a short timeout


@dataclass(frozen=True, eq=False)
class Outcome:
    """The results of all ranks for one pass over some episodes."""

    outputs: Tensor
    """[outputs, N]: log-probs and entropy, or values. 0 on tokens that are not trained."""
    loss: float
    metrics: dict[str, float]
    plan: Plan


class Workers:
    """The ranks of the actor, and the workers that generate, which may be the same."""

    def __init__(self, assignment: Assignment) -> None:
        config = assignment.config
        self._assignment = assignment
        self._is_local = is_local(config.ray.address)
        self._scratch = tempfile.TemporaryDirectory(prefix="rlpack-")
        self._places: list[Place] = []
        self.received_bytes: Counter[int] = Counter()
        """Of episodes, by rank, since this was last cleared."""
        self.can_save = False
        """False until the ranks hold a model, and while an optimizer step may be half done."""

        ranks = rank_count(config)
        tp = config.parallel.tp
        # Consecutive ranks form a tensor-parallel group, which must lie on one node.
        bundles = [tp] * (ranks // tp) + [1] * config.rollout.workers
        timeout = config.trainer.timeout_seconds
        self._hosts = Hosts(bundles, config.ray.address, config.ray.gpus, timeout)
        self._ranks: list[Remote[TrainWorker]] = self._hosts.remotes[:ranks]
        self._rollout_workers: list[Remote[RolloutWorker]] = self._hosts.remotes[ranks:]
        # One rank can speak to all the servers that the run joins.
        with_engines = self._hosts.remotes[:1] if config.rollout.servers else self._hosts.remotes
        self._generators = self._rollout_workers or with_engines
        self.generator_count = len(config.rollout.servers) or len(self._generators)

    def start(self, resume: Path | None) -> None:
        """Build the workers, from the starting model or from a verified checkpoint."""
        remotes = self._hosts.remotes
        seconds = max(self._hosts.timeout, START_UP_SECONDS)
        nodes = self._hosts.wait([remote.address() for remote in remotes], "start-up", seconds)
        crowds = Counter(nodes)
        if len(crowds) > 1 and self._is_local:
            raise SettingError(
                f"ray.address is on loopback, but the workers are on {sorted(crowds)}: "
                "use ray.address=auto"
            )
        builds = []
        for index, (remote, node) in enumerate(zip(remotes, nodes, strict=True)):
            kind = TrainWorker if index < len(self._ranks) else RolloutWorker
            builds.append(remote.build(kind, self._assignment, crowds[node]))
        self._hosts.wait(builds, "start-up", seconds)

        meeting = self._meeting(nodes[0])
        starts = [
            remote.call(TrainWorker.start, rank, len(self._ranks), meeting, resume)
            for rank, remote in enumerate(self._ranks)
        ]
        self._places = self._hosts.wait(starts, "start-up", seconds)
        if self._rollout_workers:
            joins = [self._ranks[SENDER].call(TrainWorker.join_channel, meeting, SENDER)]
            for member, receiver in enumerate(self._rollout_workers, SENDER + 1):
                joins.append(receiver.call(RolloutWorker.join_channel, meeting, member))
            self._hosts.wait(joins, "start-up", seconds)
        self.can_save = True

    def sync(self) -> int:
        """Give the rollout the actor's weights. Returns the bytes that each copy receives."""
        calls = [remote.call(RolloutWorker.receive_weights) for remote in self._rollout_workers]
        for remote in self._ranks:
            has_engine = any(remote is generator for generator in self._generators)
            calls.append(
                remote.call(TrainWorker.copy_weights if has_engine else TrainWorker.send_weights)
            )
        return max(self._hosts.wait(calls, "the weight sync"))

    def generate(self, jobs: Sequence[Job], sampling: Sampling) -> list[Sample]:
        """A sample for each job, in order."""

        def ask_all(shares: list[list[Job]]) -> list[list[Sample]]:
            pairs = zip(self._generators, shares, strict=True)
            calls = [
                remote.call(RolloutWorker.generate, share, sampling) for remote, share in pairs
            ]
            return self._hosts.wait(calls, "the rollout")

        return by_group(jobs, len(self._generators), ask_all)

    def rest(self) -> None:
        """Have the engines give up what memory they can, until the next `sync`."""
        calls = [remote.call(RolloutWorker.rest) for remote in self._generators]
        self._hosts.wait(calls, "the rollout")

    def actor_log_probs(self, episodes: Episodes) -> Tensor:
        """[N], under the policy."""
        return self._score(episodes, TrainWorker.actor_log_probs)

    def reference_log_probs(self, episodes: Episodes) -> Tensor:
        """[N], under the starting model."""
        return self._score(episodes, TrainWorker.reference_log_probs)

    def values(self, episodes: Episodes) -> Tensor:
        """[N], from the critic."""
        return self._score(episodes, TrainWorker.values)

    def actor_backward(self, episodes: Episodes, objective: Objective) -> Outcome:
        """Add the objective's gradient to the policy's."""
        return self._deal(
            episodes.only_fields(objective.fields),
            lambda remote, share: remote.call(TrainWorker.actor_backward, share, objective),
            "the actor's update",
        )

    def critic_backward(self, episodes: Episodes, objective: Objective) -> Outcome:
        """Add the objective's gradient to the critic's."""
        return self._deal(
            episodes.only_fields(objective.fields),
            lambda remote, share: remote.call(TrainWorker.critic_backward, share, objective),
            "the critic's update",
        )

    def step(self, warmup: float) -> dict[str, float]:
        """Update the weights at this share of the learning rates. Returns each gradient's norm."""
        self.can_save = False
        calls = [remote.call(TrainWorker.step, warmup) for remote in self._ranks]
        norms = self._hosts.wait(calls, "the optimizer step")[0]
        self.can_save = True
        return norms

    def save(self, folder: Path) -> None:
        """Write a checkpoint. It works even while ranks wait for one that has failed."""
        calls = [remote.call_aside(TrainWorker.save, folder) for remote in self._ranks]
        self._hosts.wait(calls, "saving")

    def ranks_answer(self) -> bool:
        """Whether all ranks of the actor are alive and not frozen."""
        return self._hosts.answer(self._ranks)

    def close(self) -> None:
        """End the workers."""
        self._hosts.close()
        self._scratch.cleanup()

    def _meeting(self, first_node: str) -> Meeting:
        if self._is_local:  # a file, so that a local run opens no port for it
            return f"{self._scratch.name}/store"
        opening = self._ranks[0].call(TrainWorker.open_store, first_node)
        (port,) = self._hosts.wait([opening], "start-up")
        return first_node, port

    def _score(
        self, episodes: Episodes, method: Callable[[TrainWorker, Share], Scores | None]
    ) -> Tensor:
        bare = episodes.only_fields(())
        outcome = self._deal(
            bare, lambda remote, share: remote.call(method, share), "scoring", training=False
        )
        return outcome.outputs[0]

    def _deal(
        self,
        episodes: Episodes,
        start: Callable[[Remote[TrainWorker], Share], Call[Scores | None]],
        phase: str,
        training: bool = True,
    ) -> Outcome:
        dp = 1 + max(place.dp_rank for place in self._places)
        batch = Batch(episodes.tokens, episodes.lengths, self._places[0].packing)
        trained = episodes.trained.numpy()
        made = batch.schedule(trained, dp, training)
        shares = []
        token_numbers = []
        for members, steps in zip(made.samples, made.steps, strict=True):
            shares.append(Share(episodes.select(members), steps))
            token_numbers.append(episodes.token_numbers(members))

        calls = []
        for rank, (remote, place) in enumerate(zip(self._ranks, self._places, strict=True)):
            share = shares[place.dp_rank]
            self.received_bytes[rank] += share.episodes.nbytes
            calls.append(start(remote, share))
        results = self._hosts.wait(calls, phase)

        assert results[0] is not None
        outputs = torch.zeros(len(results[0].values), len(episodes.tokens))
        loss = 0.0
        metrics = MetricSums()
        for place, scores in zip(self._places, results, strict=True):
            if scores is None or scores.loss is None:
                continue
            outputs[:, token_numbers[place.dp_rank][scores.tokens]] = scores.values
            loss += float(scores.loss)
            metrics.join(scores.metrics)
        return Outcome(outputs, loss, metrics.means(), made.summary)
