"""One step of PPO or GRPO: sample, reward, estimate advantages, update."""

import contextlib
import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlpack.data.prompts import Example
from rlpack.rl.advantages import gae, group_advantages, whiten
from rlpack.rl.losses import PolicyLoss, ValueLoss, kl_estimate, token_weights
from rlpack.trainer.rollout import Job, Sample, Sampling
from rlpack.trainer.setup import Setup
from rlpack.trainer.team import Team


class Step:
    """Steps count from 1. All of a step's randomness derives from the seed and its number."""

    def __init__(self, setup: Setup, team: Team, number: int) -> None:
        self.setup, self.team, self.number, self.config = setup, team, number, setup.config
        rollout, algorithm = self.config.rollout, self.config.algorithm
        self.sampling = Sampling(
            group=rollout.group,
            max_new_tokens=rollout.max_new_tokens,
            stop=setup.stop,
            temperature=rollout.temperature,
        )
        self.loss = PolicyLoss(
            **{f.name: getattr(algorithm, f.name) for f in dataclasses.fields(PolicyLoss)}
        )
        self._seconds: dict[str, float] = defaultdict(float)
        self._values: dict[str, list[float]] = defaultdict(list)

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[f"time_{phase}"] += time.perf_counter() - start

    def note(self, **values: float | Tensor) -> None:
        """A value noted several times in a step is averaged."""
        for name, value in values.items():
            self._values[name].append(float(value))

    def metrics(self) -> dict[str, Any]:
        means = {name: fmean(values) for name, values in self._values.items()}
        return (
            {"step": self.number}
            | {k: v if math.isfinite(v) else None for k, v in means.items()}
            | self._seconds
        )

    def sync(self) -> None:
        with self.timed("sync"):
            self._values["sync_bytes"] = [self.team.sync()]

    def evaluate(self, name: str) -> None:
        """The mean reward of the likeliest response to each held-out prompt."""
        with self.timed("eval"):
            greedy = dataclasses.replace(self.sampling, group=1, temperature=0)
            samples = self.team.generate([Job(ids, ()) for _, ids in self.setup.held_out], greedy)
            self.note(
                **{
                    name: self._rewards(
                        [example for example, _ in self.setup.held_out], samples
                    ).mean()
                }
            )

    def train(self) -> None:
        config, group = self.config, self.sampling.group
        count = config.rollout.prompts
        dealt = self.setup.prompts.deal(config.seed, (self.number - 1) * count, count)
        with self.timed("rollout"):
            jobs = [Job(ids, (config.seed, self.number, i)) for i, (_, ids) in enumerate(dealt)]
            samples = self.team.generate(jobs, self.sampling)
        with self.timed("reward"):
            rewards = self._rewards(
                [example for example, _ in dealt for _ in range(group)], samples
            )
        self.note(
            reward_mean=rewards.mean(),
            response_length=fmean(len(sample.tokens) for sample in samples),
        )
        data = _tensors([ids for _, ids in dealt for _ in range(group)], samples)
        with self.timed("score"):
            self._score(data, rewards)
        rng = np.random.default_rng([config.seed, self.number])
        for _ in range(config.algorithm.epochs):
            for groups in np.array_split(rng.permutation(count), config.algorithm.mini_batches):
                rows = (
                    groups[:, None] * group + np.arange(group)
                ).ravel()  # relatives stay together, to share
                self._update({name: x[rows] for name, x in data.items()})

    def _rewards(self, examples: Sequence[Example], samples: Sequence[Sample]) -> Tensor:
        tokens = [
            s.tokens[: -1 if s.tokens[-1] in self.setup.stop else None].tolist() for s in samples
        ]
        texts = [self.setup.tokenizer.decode(ids, skip_special_tokens=True) for ids in tokens]
        return torch.tensor(
            [
                self.setup.reward(example, text)
                for example, text in zip(examples, texts, strict=True)
            ]
        )

    def _score(self, data: dict[str, Tensor], rewards: Tensor) -> None:
        """Add the advantages, and all that the update needs from before it."""
        algorithm, response = self.config.algorithm, data["response"]
        if algorithm.name == "ppo":
            data["old_values"] = self.team.call("score", "critic", _batch(data))
            advantages, data["returns"] = gae(
                rewards, data["old_values"], response, algorithm.gamma, algorithm.lam
            )
            data["advantages"] = whiten(advantages, response)
        else:
            data["advantages"] = (
                group_advantages(rewards.view(-1, self.sampling.group)).view(-1, 1) * response
            )
        skip = algorithm.skip and not (self.loss.needs_every_sample or algorithm.router_coef)
        data["needed"] = needed = data["advantages"].any(1) | (not skip)
        self.note(skipped_share=1 - needed.float().mean())
        if algorithm.kl_coef:
            data["reference_log_probs"] = self.team.call("score", "reference", _batch(data))
        if (
            algorithm.epochs * algorithm.mini_batches > 1 or not algorithm.skip
        ):  # else the update's own pass gives them
            data["old_log_probs"] = torch.zeros(response.shape)
            data["old_log_probs"][needed] = self.team.call(
                "score", "actor", [x[needed] for x in _batch(data)]
            )

    def _update(self, data: dict[str, Tensor]) -> None:
        algorithm, optim = self.config.algorithm, self.config.optim
        warmup = min(self.number / max(optim.warmup_steps, 1), 1)
        data["weights"] = token_weights(
            data["response"], algorithm.aggregation
        )  # skipped samples count here too
        if algorithm.name == "ppo":
            fields = {name: data[name] for name in ("weights", "returns", "old_values")}
            with self.timed("critic"):
                loss = ValueLoss(clip=algorithm.value_clip)
                out = self.team.call("update", _batch(data), loss, fields, optim.critic_lr * warmup)
            self.note(value_loss=out["loss"], critic_grad_norm=out["grad_norm"])

        data = {name: x[data["needed"]] for name, x in data.items()}
        names = ["weights", "advantages", "old_log_probs", "reference_log_probs"]
        names += ["rollout_log_probs"] if algorithm.importance_sampling else []
        with self.timed("actor"):
            fields = {name: data[name] for name in names if name in data}
            out = self.team.call("update", _batch(data), self.loss, fields, optim.lr * warmup)
        self.note(loss=out["loss"], grad_norm=out["grad_norm"], padding_share=out["plan"].padding)
        if (response := data["response"]).any():
            old = data.get("old_log_probs", out["log_probs"])
            self.note(
                entropy=out["entropy"][response].mean(),
                rollout_gap=(old - data["rollout_log_probs"])[response].abs().mean(),
                shared_share=1 - out["plan"].stored / data["mask"].sum(),
            )
            if algorithm.kl_coef:
                self.note(
                    kl=kl_estimate(out["log_probs"], data["reference_log_probs"])[response].mean()
                )


def _batch(data: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    return data["ids"], data["mask"], data["response"]


def _tensors(prompts: Sequence[np.ndarray], samples: Sequence[Sample]) -> dict[str, Tensor]:
    rows = [
        torch.tensor(np.concatenate([p, s.tokens])) for p, s in zip(prompts, samples, strict=True)
    ]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1)
    response = (ids >= 0) & (
        torch.arange(ids.shape[1]) >= torch.tensor([len(p) for p in prompts])[:, None]
    )
    sampled = torch.zeros(ids.shape).masked_scatter_(
        response, torch.tensor(np.concatenate([s.log_probs for s in samples]))
    )
    return {
        "ids": ids.clamp(min=0),
        "mask": ids >= 0,
        "response": response,
        "rollout_log_probs": sampled,
    }
