"""The run's workers as one object, each of whose methods is a phase of a step."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from rlpack.trainer import cluster
from rlpack.trainer.config import rank_count
from rlpack.trainer.rollout import Job, Sample, Sampling
from rlpack.trainer.schema import Config


class Team:
    def __init__(self, config: Config) -> None:
        self.config, ranks, tp = config, rank_count(config), config.parallel.tp
        bundles = [tp] * (ranks // tp) + [
            1
        ] * config.rollout.workers  # consecutive ranks form a tp group
        self.workers = cluster.Workers(
            bundles, config.ray.address, config.ray.gpus, config.trainer.timeout_seconds
        )
        self.trainers = self.workers.hosts[:ranks]
        self.generators = self.workers.hosts[ranks:] or self.trainers
        self._scratch = tempfile.TemporaryDirectory(prefix="rlpack-")

    def start(self, model: Path, resume: Path | None) -> None:
        hosts, wait = self.workers.hosts, self.workers.wait
        addresses = wait([host.address.remote() for host in hosts], "start-up")
        crowd = Counter(addresses)
        if len(crowd) > 1 and cluster.is_local(self.config.ray.address):
            raise ValueError(
                f"ray.address is on loopback, but the workers are on {sorted(crowd)}: use ray.address=auto"
            )
        kinds = ["TrainWorker" if host in self.trainers else "RolloutWorker" for host in hosts]
        builds = zip(hosts, kinds, addresses, strict=True)
        wait(
            [
                h.build.remote(f"rlpack.trainer.worker:{k}", self.config, model, crowd[a])
                for h, k, a in builds
            ],
            "start-up",
        )
        meeting: Any = (
            f"{self._scratch.name}/store"  # a file, so that a local run opens no port for it
        )
        if not cluster.is_local(self.config.ray.address):
            meeting = (
                addresses[0],
                wait([hosts[0].call.remote("open_store", addresses[0])], "start-up")[0],
            )
        ranks = len(self.trainers)
        wait(
            [
                h.call.remote("start", rank, ranks, meeting, resume)
                for rank, h in enumerate(self.trainers)
            ],
            "start-up",
        )

    def call(self, method: str, *args: Any) -> Any:
        """Call every rank, and return the first one's result."""
        return self._call(self.trainers, method, args)

    def _call(self, hosts: Sequence[Any], method: str, args: Sequence[Any]) -> Any:
        import ray

        shared = [ray.put(arg) for arg in args] if len(hosts) > 1 else args
        return self.workers.wait([host.call.remote(method, *shared) for host in hosts], method)[0]

    def sync(self) -> int:
        """Give the rollout the actor's weights. Returns the bytes that each copy receives."""
        if self.generators is self.trainers:
            return self.call("sync")
        moved = 0
        while bucket := self.call("next_bucket", moved == 0):
            self._call(self.generators, "receive", [bucket])
            moved += sum(weight.nbytes for weight in bucket.values())
        return moved

    def generate(self, jobs: Sequence[Job], sampling: Sampling) -> list[Sample]:
        share = -(-len(jobs) // len(self.generators))
        calls = [
            h.call.remote("generate", jobs[i * share :][:share], sampling)
            for i, h in enumerate(self.generators)
        ]
        return list(chain.from_iterable(self.workers.wait(calls, "generate")))

    def close(self) -> None:
        self.workers.close()
        self._scratch.cleanup()
