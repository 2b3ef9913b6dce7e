"""What lives in a Ray actor: one rank of the policy, critic and reference, and a rollout."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlpack.actor import checkpoint, export, families, parallel
from rlpack.actor.actor import Actor, Critic, PackedModel
from rlpack.actor.optimizer import Optimizer
from rlpack.rl.losses import PolicyLoss, ValueLoss
from rlpack.trainer.rollout import Job, Rollout, Sample, Sampling, TransformersRollout
from rlpack.trainer.schema import Config
from rlpack.trainer.setup import model_options

Batch = tuple[Tensor, Tensor, Tensor]
"""input_ids, attention_mask, response_mask."""


class RolloutWorker:
    def __init__(self, config: Config, folder: Path, neighbours: int) -> None:
        """`neighbours` counts the workers on this node."""
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(max(cores // neighbours, 1))
        logging.getLogger("megatron").setLevel(logging.ERROR)
        self.config, self.options = config, model_options(config)
        self.folder = folder if folder.is_dir() else families.model_folder(config.model.name)
        self._rollout: Rollout | None = None

    @property
    def rollout(self) -> Rollout:
        if self._rollout is None:
            hf = families.read_config(self.folder)
            self._rollout = TransformersRollout(
                hf, self.options["dtype"], self.config.rollout.batch_size
            )
        return self._rollout

    def receive(self, bucket: export.Bucket) -> None:
        self.rollout.receive(bucket)

    def generate(self, jobs: Sequence[Job], sampling: Sampling) -> list[Sample]:
        return self.rollout.generate(jobs, sampling)


class TrainWorker(RolloutWorker):
    """Every rank is called alike. Only the first returns results, since all have the same."""

    def open_store(self, host: str) -> int:
        """On the first rank of a cluster: the port at which the ranks meet."""
        self.store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        return self.store.port

    def start(
        self, rank: int, ranks: int, meeting: str | tuple[str, int], resume: Path | None
    ) -> None:
        config, self.first = self.config, rank == 0
        store = (
            dist.FileStore(meeting, ranks) if isinstance(meeting, str) else dist.TCPStore(*meeting)
        )
        timeout = timedelta(seconds=config.trainer.timeout_seconds)
        dist.init_process_group(
            parallel.backend(), store=store, rank=rank, world_size=ranks, timeout=timeout
        )
        parallel.join(self.options["parallel"], timeout / timedelta(minutes=1))

        self.actor = Actor.from_pretrained(self.folder, **self.options)
        self.reference = (
            Actor.from_pretrained(self.folder, **self.options) if config.algorithm.kl_coef else None
        )
        self.critic = (
            Critic.from_pretrained(self.folder, **self.options)
            if config.algorithm.name == "ppo"
            else None
        )
        settings: dict[str, Any] = {
            "weight_decay": config.optim.weight_decay,
            "clip_grad": config.optim.clip_grad,
        }
        self.optimizers = {"actor": Optimizer(self.actor, lr=config.optim.lr, **settings)}
        if self.critic:
            self.optimizers["critic"] = Optimizer(
                self.critic, lr=config.optim.critic_lr, **settings
            )
        for name, optimizer in self.optimizers.items() if resume else ():
            checkpoint.load(Path(resume or "", name), optimizer.model, optimizer)

    def save(self, folder: Path) -> None:
        for name, optimizer in self.optimizers.items():
            checkpoint.save(folder / name, optimizer.model, optimizer)

    def sync(self) -> int:
        """Hand the actor's weights to this worker's own rollout. Returns the bytes."""
        moved = 0
        for bucket in self.actor.export(self.config.rollout.quantization):
            self.receive(bucket)
            moved += sum(weight.nbytes for weight in bucket.values())
        return moved

    def next_bucket(self, first: bool) -> export.Bucket | None:
        """For rollout workers of their own: the next bucket, on the host, or None after the last."""
        if first:
            self.buckets: Iterator[export.Bucket] = self.actor.export(
                self.config.rollout.quantization
            )
        bucket = next(self.buckets, None)
        return (
            {name: weight.to("cpu") for name, weight in bucket.items()}
            if bucket and self.first
            else None
        )

    @torch.no_grad()
    def score(self, role: str, batch: Batch) -> Tensor | None:
        """The critic's values, or the actor's or the reference's log-probs."""
        model: PackedModel = getattr(self, role)
        out = (
            model(*batch)
            if role == "critic"
            else model(*batch, temperature=self.config.rollout.temperature)[0]
        )
        return out if self.first else None

    def update(
        self, batch: Batch, loss: PolicyLoss | ValueLoss, fields: dict[str, Tensor], lr: float
    ) -> dict[str, Any] | None:
        optimizer = self.optimizers["actor" if isinstance(loss, PolicyLoss) else "critic"]
        if isinstance(loss, PolicyLoss):
            temperature, router = self.config.rollout.temperature, self.config.algorithm.router_coef
            out = self.actor.backward(
                *batch, loss, fields, temperature=temperature, router_loss=router
            )._asdict()
        else:
            assert self.critic is not None
            out = {"loss": self.critic.backward(*batch, loss, fields)[0]}
        out |= {
            "loss": float(out["loss"]),
            "grad_norm": optimizer.step(lr),
            "plan": optimizer.model.last_plan,
        }
        return out if self.first else None
