"""The first half of a step: play episodes, reward them, and turn them into samples to train on."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rlpack.data.examples import Example
from rlpack.rl.episodes import Episodes
from rlpack.rollout.conversation import Conversation
from rlpack.rollout.engine import Job, Sampling
from rlpack.trainer.setup import Setup
from rlpack.trainer.workers import Workers

EPOCHS_BETWEEN_ROUNDS = 2**20
"""A further round of sampling deals from far down the stream, so a step's prompts stay its own."""

Timer = Callable[[str], contextlib.AbstractContextManager[object]]


class Group(NamedTuple):
    """The episodes of one prompt."""

    chats: list[Conversation]
    rewards: list[float]

    @property
    def is_level(self) -> bool:
        """Whether none of them has an advantage."""
        return len(set(self.rewards)) == 1


class Collector:
    """Plays the episodes of one step.

    Args:
        setup: The run's.
        workers: They generate.
        timed: Makes a context that adds its time to a phase.
    """

    def __init__(self, setup: Setup, workers: Workers, timed: Timer) -> None:
        self._setup = setup
        self._config = setup.config
        self._workers = workers
        self._timed = timed
        rollout = self._config.rollout
        self._sampling = Sampling(
            max_new_tokens=rollout.max_new_tokens,
            stop=setup.stop,
            temperature=rollout.temperature,
            top_k=rollout.top_k,
            top_p=rollout.top_p,
            stop_strings=tuple(rollout.stop),
        )

    def held_out(self) -> list[Group]:
        """The likeliest episode for each held-out prompt."""
        greedy = dataclasses.replace(self._sampling, temperature=0)
        return self._play(self._setup.held_out, greedy, seed=(), size=1)

    def sample(self, step: int) -> tuple[list[Group], list[Group]]:
        """All groups that were played, and those to train on.

        With `algorithm.resample_rounds` those are groups whose rewards differ, as in DAPO.
        """
        played = self._round(step, 0)
        rounds = self._config.algorithm.resample_rounds
        if not rounds:
            return played, played
        wanted = self._config.rollout.prompts
        useful = [group for group in played if not group.is_level]
        for number in range(1, rounds + 1):
            if len(useful) >= wanted:
                break
            more = self._round(step, number)
            played += more
            useful += [group for group in more if not group.is_level]
        return played, useful[:wanted] or played[:wanted]

    def _round(self, step: int, number: int) -> list[Group]:
        rollout = self._config.rollout
        prompts = self._setup.prompts
        position = (step - 1) * rollout.prompts + number * EPOCHS_BETWEEN_ROUNDS * len(
            prompts.items
        )
        dealt = prompts.deal(self._config.seed, position, rollout.prompts)
        seed = (self._config.seed, step)
        return self._play(dealt, self._sampling, seed, rollout.group, number * rollout.prompts)

    def _play(
        self,
        dealt: Sequence[tuple[Example, np.ndarray]],
        sampling: Sampling,
        seed: tuple[int, ...],
        size: int,
        first_group: int = 0,
    ) -> list[Group]:
        examples = []
        jobs = []
        for group, (example, prompt) in enumerate(dealt, first_group):
            examples += [example] * size
            jobs += [Job(prompt, (*seed, group, member), group) for member in range(size)]

        player = self._setup.player
        # An engine holds each episode's cache until that ends, so only so many are under way.
        capacity = self._config.rollout.batch_size * self._workers.generator_count
        at_once = len(jobs) if player.environment is None else max(capacity // size, 1) * size
        chats = []
        with self._timed("rollout"):
            for start in range(0, len(jobs), at_once):
                part = slice(start, start + at_once)
                chats += player.play(examples[part], jobs[part], self._workers.generate, sampling)
        with self._timed("reward"):
            rewards = self._setup.rewards.add_to(chats)
        parts = [slice(start, start + size) for start in range(0, len(chats), size)]
        return [Group(chats[part], rewards[part]) for part in parts]


def as_episodes(groups: Sequence[Group]) -> Episodes:
    """The samples of these episodes, with the field `rollout_log_probs`."""
    stretches = []
    lengths = []
    owners = []
    group_numbers = []
    owner_numbers = itertools.count()
    for group_number, group in enumerate(groups):
        for chat, owner in zip(group.chats, owner_numbers, strict=False):
            for sample in chat.samples:
                own = [
                    part for passage in sample for part in (passage.shown, passage.written.tokens)
                ]
                stretches += own
                lengths.append(sum(map(len, own)))
                owners.append(owner)
                group_numbers.append(group_number)

    is_written = np.tile([False, True], len(stretches) // 2)
    episodes = Episodes(
        tokens=np.concatenate(stretches).astype(np.int32),
        lengths=np.array(lengths),
        trained=torch.from_numpy(is_written.repeat([len(part) for part in stretches])),
        owners=np.array(owners),
        groups=np.array(group_numbers),
    )
    responses = [
        response for group in groups for chat in group.chats for response in chat.responses
    ]
    log_probs = torch.from_numpy(np.concatenate([response.log_probs for response in responses]))
    return episodes.with_fields(rollout_log_probs=episodes.scatter(log_probs))
