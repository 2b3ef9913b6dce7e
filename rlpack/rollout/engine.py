"""What a run asks of a rollout engine.

Each sample's randomness comes from its own seed, so neither batching nor ranks change it.
"""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rlpack.quant import Quantized
from rlpack.rollout.names import ENGINES


class Job(NamedTuple):
    """One prompt to answer."""

    prompt: np.ndarray
    """Its token ids."""
    seed: tuple[int, ...]
    """With a sample's number in its group, this fixes that sample's randomness."""


class Sample(NamedTuple):
    """One response."""

    tokens: np.ndarray
    """With its stop token, if it has one."""
    log_probs: np.ndarray
    """Of each token, under the distribution that it was drawn from."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to answer."""

    group: int
    """Responses to each prompt."""
    max_new_tokens: int
    stop: tuple[int, ...]
    """The token ids that end a response."""
    temperature: float
    """0 takes the likeliest token."""


class Engine(Protocol):
    """A copy of the policy that generates. It has no weights until it receives the actor's."""

    def __init__(self, config: Any, dtype: torch.dtype, batch_size: int) -> None:
        """From the model's Hugging Face config, and the most sequences to generate at a time."""

    def receive(self, weights: Mapping[str, Tensor | Quantized]) -> None:
        """Take a bucket of weights under Hugging Face names."""

    def generate(self, jobs: Sequence[Job], sampling: Sampling) -> list[Sample]:
        """`sampling.group` samples for each job, in order."""


def engine_class(name: str) -> type[Engine]:
    """The engine that `rollout.engine` names."""
    return pkgutil.resolve_name(ENGINES[name])
