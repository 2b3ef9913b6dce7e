"""One step of a run: sample, reward, estimate advantages, update."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpack.errors import SettingError
from rlpack.ops.loss_checks import OTHER_FORM, is_per_token
from rlpack.ops.objective import Objective
from rlpack.packing.arrays import Ints
from rlpack.rl.advantages import gae, group_advantages, whiten
from rlpack.rl.episodes import Episodes
from rlpack.rl.losses import OnPolicy, ValueLoss, kl_estimate, overlong_penalty, token_weights
from rlpack.trainer.collecting import Collector, Group, as_episodes
from rlpack.trainer.setup import Setup
from rlpack.trainer.workers import Outcome, Workers

NORM_METRICS = {"actor": "grad_norm", "critic": "critic_grad_norm"}


class Step:
    """Steps count from 1. All of a step's randomness derives from the seed and its number."""

    def __init__(self, setup: Setup, workers: Workers, number: int) -> None:
        self.setup = setup
        self.config = setup.config
        self.workers = workers
        self.number = number
        self.updates = 0
        """The optimizer steps that it has taken so far."""
        self.has_signal = False
        """Whether any of its rewards differed from another that it is compared with."""

        self.groups: list[Group] = []
        """All that it played."""

        self._collector = Collector(setup, workers, self._timed)
        self._seconds: dict[str, float] = defaultdict(float)
        self._values: dict[str, list[float]] = defaultdict(list)

    def metrics(self) -> dict[str, Any]:
        """The step's line of metrics.jsonl. A value that is not finite is None."""
        line: dict[str, Any] = {"step": self.number}
        for name, values in self._values.items():
            mean = sum(values) / len(values)
            line[name] = mean if math.isfinite(mean) else None
        return line | self._seconds

    def sync(self) -> None:
        """Give the rollout the actor's weights."""
        with self._timed("sync"):
            self._values["sync_bytes"] = [self.workers.sync()]

    def evaluate(self, name: str) -> None:
        """Note the mean reward of the likeliest response to each held-out prompt."""
        with self._timed("eval"):
            untimed = Collector(self.setup, self.workers, contextlib.nullcontext)
            self._note(**{name: fmean(group.rewards[0] for group in untimed.held_out())})

    def train(self) -> None:
        """Sample episodes, and update the weights on them."""
        self.workers.received_bytes.clear()
        episodes, rewards = self._sample()
        with self._timed("score"):
            episodes = self._with_advantages(episodes, rewards)
            episodes, objective = self._with_log_probs(episodes)

        algorithm = self.config.algorithm
        generator = np.random.default_rng([self.config.seed, self.number])
        count = int(episodes.groups[-1]) + 1
        for _ in range(algorithm.epochs):
            shuffled_groups = generator.permutation(count)
            # A group stays in one mini-batch, so that its prompt is shared.
            for groups in np.array_split(shuffled_groups, min(algorithm.mini_batches, count)):
                members = [np.flatnonzero(episodes.groups == group) for group in groups]
                self._update(episodes.select(np.concatenate(members)), objective)
        self._note(batch_bytes=max(self.workers.received_bytes.values()))

    def _sample(self) -> tuple[Episodes, Tensor]:
        """The samples to train on, and each episode's reward."""
        self.groups, chosen = self._collector.sample(self.number)
        with self._timed("rollout"):
            self.workers.rest()
        self._note_episodes()

        rewards = torch.tensor([reward for group in chosen for reward in group.rewards])
        algorithm = self.config.algorithm
        if algorithm.overlong_share:
            chats = [chat for group in chosen for chat in group.chats]
            lengths = [max(len(response.tokens) for response in chat.responses) for chat in chats]
            longest = self.config.rollout.max_new_tokens
            buffer = int(algorithm.overlong_share * longest)
            penalty = overlong_penalty(torch.tensor(lengths), longest, buffer)
            penalty *= algorithm.overlong_penalty
            self._note(overlong_penalty=penalty.mean())
            rewards += penalty
        return as_episodes(chosen), rewards

    def _note_episodes(self) -> None:
        """Over all that were played, since those that are left out would flatter the model."""
        chats = [chat for group in self.groups for chat in group.chats]
        lengths = [sum(len(response.tokens) for response in chat.responses) for chat in chats]
        rewards = torch.tensor([reward for group in self.groups for reward in group.rewards])
        self._note(
            reward_mean=rewards.mean(),
            response_length=fmean(lengths),
            truncated_share=fmean(chat.is_cut_short for chat in chats),
        )
        if self.config.rollout.environment is not None:
            self._note(turns=fmean(len(chat.responses) for chat in chats))
        if self.config.algorithm.resample_rounds:
            self._note(groups_sampled=len(self.groups))
        if len(chats[0].rewards) > 1:
            for name in chats[0].rewards:
                self._note(**{f"reward/{name}": fmean(chat.rewards[name] for chat in chats)})

    def _with_advantages(self, episodes: Episodes, rewards: Tensor) -> Episodes:
        algorithm = self.config.algorithm
        if algorithm.name != "ppo":
            by_group = rewards.view(-1, self.config.rollout.group)
            advantages = group_advantages(by_group, algorithm.normalize_advantages)
            self.has_signal = bool(advantages.any())
            return episodes.with_fields(advantages=episodes.unpadded(advantages.view(-1, 1)))

        self.has_signal = len(rewards) == 1 or bool((rewards != rewards[0]).any())
        episodes = episodes.with_fields(old_values=self.workers.values(episodes))
        values = episodes.padded("old_values")
        advantages, returns = gae(rewards, values, episodes.mask, algorithm.gamma, algorithm.lam)
        return episodes.with_fields(
            advantages=episodes.unpadded(whiten(advantages, episodes.mask)),
            returns=episodes.unpadded(returns),
        )

    def _with_log_probs(self, episodes: Episodes) -> tuple[Episodes, Objective]:
        """Add the log-probs that the objective needs from before the update."""
        algorithm = self.config.algorithm
        objective = self.setup.objective
        needed = self._needed(episodes)
        self._note(skipped_share=1 - len(needed) / len(episodes))

        scorers = {}
        if "reference_log_probs" in objective.fields:
            scorers["reference_log_probs"] = self.workers.reference_log_probs
        if "old_log_probs" in objective.fields:
            if algorithm.skip and algorithm.epochs * algorithm.mini_batches == 1:
                objective = OnPolicy(objective)
            else:
                scorers["old_log_probs"] = self.workers.actor_log_probs
        for name, score in scorers.items():
            log_probs = torch.zeros(len(episodes.tokens))
            log_probs[episodes.token_numbers(needed)] = score(episodes.select(needed))
            episodes = episodes.with_fields(**{name: log_probs})
        return episodes, objective

    def _needed(self, episodes: Episodes) -> Ints:
        """The samples that can change the actor's update."""
        algorithm = self.config.algorithm
        all_count = self.setup.objective.needs_every_sample or algorithm.router_coef
        if all_count or not algorithm.skip:
            return np.arange(len(episodes))
        return episodes.samples_where(episodes.padded("advantages").any(1))

    def _update(self, episodes: Episodes, objective: Objective) -> None:
        """Both gradients come before either step, so a failure in one leaves the weights alone."""
        algorithm = self.config.algorithm
        # Before any episode is skipped, since those count in the mean too.
        weights = token_weights(
            episodes.mask, algorithm.aggregation, self.config.rollout.max_new_tokens
        )
        episodes = episodes.with_fields(weights=episodes.unpadded(weights))
        if algorithm.name == "ppo":
            with self._timed("critic"):
                value_loss = ValueLoss(clip=algorithm.value_clip)
                self._note(value_loss=self.workers.critic_backward(episodes, value_loss).loss)

        episodes = episodes.select(self._needed(episodes))
        with self._timed("actor"):
            outcome = self.workers.actor_backward(episodes, objective)
            _check_form(objective, episodes, outcome)
        with self._timed("optimizer"):
            warmup = min(self.number / max(self.config.optim.warmup_steps, 1), 1)
            norms = self.workers.step(warmup)
        self.updates += 1
        self._note(**{NORM_METRICS[role]: norm for role, norm in norms.items()})
        self._note_outcome(episodes, outcome)

    def _note_outcome(self, episodes: Episodes, outcome: Outcome) -> None:
        self._note(loss=outcome.loss, padding_share=outcome.plan.padding)
        self._note(**outcome.metrics)
        trained = episodes.trained
        if not trained.any():
            return
        log_probs, entropy = outcome.outputs
        old_log_probs = episodes.fields.get("old_log_probs", log_probs)
        gap = old_log_probs - episodes.fields["rollout_log_probs"]
        self._note(
            entropy=entropy[trained].mean(),
            rollout_gap=gap[trained].abs().mean(),
            rollout_kl=kl_estimate(episodes.fields["rollout_log_probs"], log_probs)[trained].mean(),
            shared_share=1 - outcome.plan.stored / len(episodes.tokens),
        )
        if "reference_log_probs" in episodes.fields:
            kl = kl_estimate(log_probs, episodes.fields["reference_log_probs"])
            self._note(kl=kl[trained].mean())

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[f"time_{phase}"] += time.perf_counter() - start

    def _note(self, **values: float | Tensor) -> None:
        """A value that is noted several times in a step is averaged."""
        for name, value in values.items():
            self._values[name].append(float(value))


def _check_form(objective: Objective, episodes: Episodes, outcome: Outcome) -> None:
    """The workers ran the objective in chunks, trusting the form that it declares."""
    if objective.whole_samples:
        return
    trained = episodes.trained
    fields = {name: episodes.fields[name][trained] for name in objective.fields}
    if not is_per_token(objective, outcome.outputs[:, trained], fields):
        raise SettingError(f"algorithm.objective ties a token's loss to other tokens. {OTHER_FORM}")
