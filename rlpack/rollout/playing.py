"""Play episodes: in each round the model takes a turn in all of them, and then they all answer."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from rlpack.data.calls import CallFailed, Limits, call_all
from rlpack.data.examples import Example
from rlpack.data.messages import read_text_or_messages
from rlpack.data.rewards import as_reward
from rlpack.data.templates import Template
from rlpack.errors import EpisodeError
from rlpack.rollout.conversation import Conversation
from rlpack.rollout.engine import Job, Sample, Sampling
from rlpack.rollout.environment import Environment

ENVIRONMENT_REWARD = "environment"
Generate = Callable[[Sequence[Job], Sampling], list[Sample]]


@dataclass(frozen=True, kw_only=True)
class Player:
    """How a run gets from prompts to finished episodes."""

    template: Template
    environment: type[Environment] | None = None
    """With none, an episode is one response."""
    limits: Limits = Limits()
    """For calls of the environment, which are never repeated: they change it."""
    max_turns: int = 1
    max_tokens: int = 2**31
    """Of a whole episode."""

    def play(
        self,
        examples: Sequence[Example],
        jobs: Sequence[Job],
        generate: Generate,
        sampling: Sampling,
    ) -> list[Conversation]:
        """An episode for each example, from the job for its first turn.

        Raises:
            EpisodeError: The environment raised, took too long, or returned the wrong thing.
        """
        chats = [
            Conversation(example, job.prompt) for example, job in zip(examples, jobs, strict=True)
        ]
        if self.environment is None:
            for chat, sample in zip(chats, generate(jobs, sampling), strict=True):
                chat.add_response(sample, self.template, sampling.stop)
            return chats

        made = self._call("__init__", [self.environment for _ in chats], chats)
        environments = dict(zip(chats, made, strict=True))
        try:
            self._open(environments)
            self._take_turns(environments, dict(zip(chats, jobs, strict=True)), generate, sampling)
            self._collect_rewards(environments)
        except Exception:
            with contextlib.suppress(EpisodeError):  # the first failure is the one to report
                self._call("close", [environment.close for environment in made], chats)
            raise
        self._call("close", [environment.close for environment in made], chats)
        return chats

    def _open(self, environments: dict[Conversation, Environment]) -> None:
        calls = []
        for chat, environment in environments.items():
            example = chat.example
            calls.append(
                partial(environment.open, example.prompt, example.answer, example.row.values)
            )
        chats = list(environments)
        for chat, prompt in zip(chats, self._call("open", calls, chats), strict=True):
            if prompt is None:
                continue
            checked = read_text_or_messages(
                prompt, chat.example.row.where, "the environment's prompt"
            )
            chat.example = replace(chat.example, prompt=checked)
            (ids,) = self.template.encode([chat.example])
            chat.prompt = np.array(ids, np.int32)

    def _take_turns(
        self,
        environments: dict[Conversation, Environment],
        first_jobs: dict[Conversation, Job],
        generate: Generate,
        sampling: Sampling,
    ) -> None:
        numbers = {chat: number for number, chat in enumerate(environments)}
        live = list(environments)
        for turn in range(self.max_turns):
            jobs = []
            for chat in live:
                first = first_jobs[chat]
                jobs.append(Job(chat.prompt, (*first.seed, turn), first.group, numbers[chat]))
            for chat, sample in zip(live, generate(jobs, sampling), strict=True):
                chat.add_response(sample, self.template, sampling.stop)

            live = [chat for chat in live if not chat.is_cut_short]
            calls = [partial(environments[chat].reply, chat.last_response) for chat in live]
            replies = zip(live, self._call("reply", calls, live), strict=True)
            answered = {chat: reply for chat, reply in replies if reply is not None}
            for chat, reply in answered.items():
                chat.add_reply(_as_messages(reply, chat), self.template, sampling.stop)
                is_full = len(chat.prompt) + sampling.max_new_tokens > self.max_tokens
                chat.is_cut_short = is_full or turn + 1 == self.max_turns
            live = [chat for chat in answered if not chat.is_cut_short]
            if not live:
                return

    def _collect_rewards(self, environments: dict[Conversation, Environment]) -> None:
        chats = list(environments)
        calls = [partial(environments[chat].reward, chat.last_response) for chat in chats]
        for chat, reward in zip(chats, self._call("reward", calls, chats, as_reward), strict=True):
            chat.rewards[ENVIRONMENT_REWARD] = reward

    def _call(
        self,
        method: str,
        calls: Sequence[Callable[[], Any]],
        chats: Sequence[Conversation],
        check: Callable[[Any], Any] = lambda result: result,
    ) -> list[Any]:
        try:
            return call_all(calls, replace(self.limits, retries=0), check)
        except CallFailed as failure:
            chat = chats[failure.number]
            raise EpisodeError(
                f"the environment's {method} {failure.what} on {chat.example.row.where}\n"
                f"  prompt: {chat.example.prompt!r}\n"
                f"  turns: {chat.turns!r}"
            ) from failure.__cause__


def _as_messages(reply: Any, chat: Conversation) -> list[dict[str, Any]]:
    if isinstance(reply, str):
        reply = [{"role": "tool" if chat.example.tools else "user", "content": reply}]
    messages = read_text_or_messages(reply, chat.example.row.where, "the environment's reply")
    assert isinstance(messages, list)
    return messages
