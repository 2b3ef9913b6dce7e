"""What lives in a Ray actor: a rollout engine, and one rank of the policy, critic and reference.

The driver imports this module to name its methods, so Megatron is loaded only once a worker starts.
"""

import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import rlpack
from rlpack.actor import parallel
from rlpack.models import hub
from rlpack.ops.objective import Objective
from rlpack.ops.scoring import Scores
from rlpack.packing.batch import Batch, Work
from rlpack.packing.pieces import Step
from rlpack.packing.request import Request
from rlpack.packing.schedule import Packing
from rlpack.rl.episodes import Episodes
from rlpack.rollout.engine import (
    Engine,
    EngineSpec,
    Job,
    Sample,
    Sampling,
    ServerOptions,
    Weights,
    engine_class,
)
from rlpack.rollout.transport import SENDER, WeightChannel
from rlpack.trainer.options import model_options
from rlpack.trainer.schema import Config

if TYPE_CHECKING:
    from rlpack.actor.packed_model import PackedModel

# The driver's deadline must pass first, since only it can tell a stuck worker from a failed one.
COLLECTIVE_GRACE = timedelta(minutes=1)

Meeting = str | tuple[str, int]
"""Where workers find each other: a file on one machine, or a host and a port."""


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """What every worker is told at its start."""

    config: Config
    description: Path
    """The run's own copy of the model's config."""
    weights: Path
    """The starting model, where the driver found it."""
    needs_reference: bool
    server: ServerOptions


class Share(NamedTuple):
    """One data-parallel rank's part of a mini-batch."""

    episodes: Episodes
    steps: list[Step]
    """They number the episodes as the share does."""


class Place(NamedTuple):
    """What the driver needs to know of a rank, to deal to it."""

    dp_rank: int
    packing: Packing


class RolloutWorker:
    """Generates. `neighbours` counts the workers on this node, which share its cores."""

    def __init__(self, assignment: Assignment, neighbours: int) -> None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(max(cores // neighbours, 1))
        # This process is rlpack's own, and its user can do nothing about Megatron's notices.
        logging.getLogger("megatron").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module="megatron")
        warnings.filterwarnings("ignore", category=FutureWarning)

        self.assignment = assignment
        self.config = assignment.config
        self.options = model_options(self.config)
        self.model_config = hub.read_config(assignment.description)
        self.timeout = timedelta(seconds=self.config.trainer.timeout_seconds) + COLLECTIVE_GRACE
        self._engine: Engine | None = None

    @property
    def engine(self) -> Engine:
        """Made at its first use: a rank of the actor has none if others generate."""
        if self._engine is None:
            rollout = self.config.rollout
            spec = EngineSpec(
                config=self.model_config,
                dtype=self.options.dtype,
                batch_size=rollout.batch_size,
                description=self.assignment.description,
                quantization=rollout.quantization,
                server=self.assignment.server,
            )
            self._engine = engine_class(rollout.engine)(spec)
        return self._engine

    def join_channel(self, meeting: Meeting, member: int) -> None:
        """Connect the actor's first rank, as member 0, with the rollout workers."""
        members = 1 + self.config.rollout.workers
        self.channel = WeightChannel(_store(meeting), member, members, self.timeout)

    def receive_weights(self) -> int:
        """Take what `TrainWorker.send_weights` sends, and return its bytes."""
        return self._take(self.channel.receive())

    def generate(self, jobs: Sequence[Job], sampling: Sampling) -> list[Sample]:
        """A sample for each job."""
        return self.engine.generate(jobs, sampling)

    def rest(self) -> None:
        """Have the engine give up what memory it can, until the next weights come."""
        self.engine.rest()

    def _take(self, buckets: Iterable[Weights]) -> int:
        sizes: list[int] = []

        def counted() -> Iterator[Weights]:
            for bucket in buckets:
                sizes.extend(weight.nbytes for weight in bucket.values())
                yield bucket

        self.engine.load(counted())
        return sum(sizes)


class TrainWorker(RolloutWorker):
    """One rank. It is given only its own episodes, and returns only its own results."""

    def open_store(self, host: str) -> int:
        """On the first rank of a cluster: the port at which the workers meet."""
        self._served_store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        return self._served_store.port

    def start(self, rank: int, ranks: int, meeting: Meeting, resume: Path | None) -> Place:
        """Join the other ranks, build the models, and load the start or a verified checkpoint."""
        store = dist.PrefixStore("ranks", _store(meeting))
        dist.init_process_group(
            parallel.backend(), store=store, rank=rank, world_size=ranks, timeout=self.timeout
        )
        parallel.join(self.options.parallel, self.timeout / timedelta(minutes=1))
        from rlpack.actor.checkpoint.loading import load

        options = vars(self.options)
        self.actor = rlpack.Actor(self.model_config, **options)
        trained: dict[str, PackedModel] = {"actor": self.actor}
        if self.config.algorithm.name == "ppo":
            self.critic = rlpack.Critic(self.model_config, **options)
            trained["critic"] = self.critic
        if self.assignment.needs_reference:
            self.reference = rlpack.Actor(self.model_config, **options)
            self.reference.fill_weights(self._starting_weights())

        optim = self.config.optim
        self.optimizers = {}
        for role, model in trained.items():
            optimizer = rlpack.Optimizer(
                model, lr=0.0, weight_decay=optim.weight_decay, clip_grad=optim.clip_grad
            )
            if resume is None:
                model.fill_weights(self._starting_weights())
            else:
                load(resume / role, model, optimizer, verified=True)
            self.optimizers[role] = optimizer
        return Place(self.actor.model.pg_collection.dp.rank(), self.actor.packing)

    def save(self, folder: Path) -> None:
        """Write this rank's part of a checkpoint. It waits for no other rank."""
        from rlpack.actor.checkpoint.saving import save

        # The default stream may be waiting in a collective for a rank that has failed.
        own_stream = torch.cuda.Stream() if torch.cuda.is_available() else None
        with torch.cuda.stream(own_stream):
            for role, optimizer in self.optimizers.items():
                save(folder / role, optimizer.model, optimizer)

    def copy_weights(self) -> int:
        """Hand the actor's weights to this worker's own engine, and return their bytes."""
        return self._take(self._buckets())

    def send_weights(self) -> int:
        """Gather the actor's weights, and from the first rank send them to any rollout workers."""
        if dist.get_rank() == SENDER and self.config.rollout.workers:
            self.channel.send(self._buckets())
        else:
            for _ in self._buckets():  # gathering takes every rank
                pass
        return 0

    def actor_log_probs(self, share: Share) -> Scores | None:
        """Log-probs and entropy under the policy."""
        return self._run(self.actor, share)

    def reference_log_probs(self, share: Share) -> Scores | None:
        """The same under the starting model."""
        return self._run(self.reference, share)

    def values(self, share: Share) -> Scores | None:
        """The critic's."""
        return self._run(self.critic, share)

    def actor_backward(self, share: Share, objective: Objective) -> Scores | None:
        """Add the objective's gradient to the policy's."""
        return self._run(self.actor, share, objective, self.config.algorithm.router_coef)

    def critic_backward(self, share: Share, objective: Objective) -> Scores | None:
        """Add the objective's gradient to the critic's."""
        return self._run(self.critic, share, objective)

    def step(self, warmup: float) -> dict[str, float]:
        """Update each model at this share of its learning rate. Returns the gradients' norms."""
        rates = {"actor": self.config.optim.lr, "critic": self.config.optim.critic_lr}
        norms = {}
        for role, optimizer in self.optimizers.items():
            norms[role] = optimizer.step(warmup * rates[role])
        if torch.cuda.is_available():  # `save` reads the weights on another stream
            torch.cuda.synchronize()
        return norms

    def _starting_weights(self) -> hub.StoredWeights:
        folder = self.assignment.weights
        if not folder.is_dir():  # another node has a model cache of its own
            folder = hub.model_folder(self.config.model.name)
        return hub.StoredWeights(folder, hub.read_config(folder))

    def _buckets(self) -> Iterator[Weights]:
        rollout = self.config.rollout
        yield from self.actor.export(rollout.quantization)
        if rollout.engine == "sglang":  # it builds the whole multimodal model
            for name, weight in self.actor.constants.encoder.items():
                yield {name: weight.to(parallel.current_device())}

    @torch.no_grad()
    def _run(
        self,
        model: "PackedModel",
        share: Share,
        objective: Objective | None = None,
        router_loss: float = 0.0,
    ) -> Scores | None:
        """This rank's results on the host, or None if another rank returns the same."""
        episodes = share.episodes
        batch = Batch(episodes.tokens.astype(np.int64), episodes.lengths, model.packing)
        temperature = self.config.rollout.temperature
        request = Request(episodes.trained.numpy(), temperature, episodes.fields)
        work = Work(batch, request, np.arange(len(episodes)), share.steps)
        scores = model.run(work, objective, router_loss)
        if model.model.pg_collection.tp.rank() > 0:
            return None
        assert scores.loss is not None
        scores.metrics.to_host()
        return Scores(scores.tokens, scores.values.cpu(), scores.loss.cpu(), scores.metrics)


def _store(meeting: Meeting) -> dist.Store:
    return dist.FileStore(meeting, -1) if isinstance(meeting, str) else dist.TCPStore(*meeting)
