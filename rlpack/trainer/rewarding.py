"""A run's sources of reward, added up by their weights."""

from collections.abc import Sequence

from rlpack.data.calls import Limits
from rlpack.data.examples import Example
from rlpack.data.rewards import Response, Reward
from rlpack.errors import SettingError
from rlpack.rollout.conversation import Conversation
from rlpack.rollout.playing import ENVIRONMENT_REWARD
from rlpack.trainer import tiny
from rlpack.trainer.schema import Config


def function_names(config: Config) -> list[str]:
    """The reward functions that the settings name, or their default for a data file."""
    reward = config.reward
    if reward.function or reward.functions:
        return [reward.function] if reward.function else reward.functions
    return ["gsm8k"] if config.data.path and not config.rollout.environment else []


def call_limits(config: Config) -> Limits:
    """How reward functions and environments are called."""
    reward = config.reward
    seconds = reward.timeout_seconds or config.trainer.timeout_seconds
    return Limits(concurrency=reward.concurrency, seconds=seconds, retries=reward.retries)


class Rewards:
    """The reward functions, and the environment's own reward, which has a weight of 1.

    Raises:
        SettingError: A function cannot be loaded, or two have one name.
    """

    def __init__(self, config: Config) -> None:
        limits = call_limits(config)
        names = function_names(config)
        self.functions = [Reward(name, limits, number) for number, name in enumerate(names)]
        has_environment = config.rollout.environment is not None
        if not names and not has_environment:
            self.functions = [Reward(tiny.reward, limits)]

        self._weights = {ENVIRONMENT_REWARD: 1.0} if has_environment else {}
        weights = config.reward.weights or [1.0] * len(self.functions)
        if len(weights) != len(self.functions):
            raise SettingError("reward.weights needs one number for each reward function")
        for function, weight in zip(self.functions, weights, strict=True):
            if function.name in self._weights:
                raise SettingError(
                    f"two rewards are named {function.name}, and each is logged by name"
                )
            self._weights[function.name] = weight
        self.wants_row = has_environment or any(function.wants_row for function in self.functions)
        """Whether a reward may depend on any column."""

    def check(self, examples: Sequence[Example]) -> None:
        """See `Reward.check`."""
        for function in self.functions:
            function.check(examples)

    def add_to(self, chats: Sequence[Conversation]) -> list[float]:
        """Note each function's reward for each episode's last turn, and return the totals."""
        responses = [
            Response(chat.example, chat.last_response, chat.responses[-1].tokens.tolist())
            for chat in chats
        ]
        for function in self.functions:
            for chat, reward in zip(chats, function.of_all(responses), strict=True):
                chat.rewards[function.name] = reward
        return [self._total(chat) for chat in chats]

    def _total(self, chat: Conversation) -> float:
        return sum(weight * chat.rewards[name] for name, weight in self._weights.items())
