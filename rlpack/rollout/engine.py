"""What a run asks of a rollout engine."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rlpack.quant import Quantized
from rlpack.rollout.names import ENGINES

Weights = Mapping[str, Tensor | Quantized]
"""Under Hugging Face names."""


class Job(NamedTuple):
    """One response to write."""

    prompt: np.ndarray
    """Its token ids. Neighbouring jobs with equal prompts share their prefill."""
    seed: tuple[int, ...]
    """Fixes its randomness, where the engine can, so that neither batching nor ranks change it."""
    group: int = 0
    """Jobs of one group always go to the same engine, which may still hold their prefix."""
    episode: int | None = None
    """Set if the next call may bring this episode's next turn."""


class Sample(NamedTuple):
    """One response."""

    tokens: np.ndarray
    """With its stop token, or the token that completed its stop string."""
    log_probs: np.ndarray
    """Of each token, under the distribution that it was drawn from."""
    is_truncated: bool
    """Whether it ended only because it reached the longest length."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to answer."""

    max_new_tokens: int
    stop: tuple[int, ...]
    """The token ids that end a response."""
    temperature: float
    """0 takes the likeliest token."""
    top_k: int | None = None
    """Draw only from this many of the likeliest tokens."""
    top_p: float = 1.0
    """And of those, only from the fewest that have this much of the whole probability."""
    stop_strings: tuple[str, ...] = ()

    @property
    def truncates(self) -> bool:
        """Whether it leaves tokens out of the model's distribution."""
        return self.temperature > 0 and (self.top_k is not None or self.top_p < 1)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """For an engine that is a server."""

    addresses: Sequence[str] = ()
    """Servers to join. With none, the engine starts its own."""
    key: str | None = field(default=None, repr=False)
    """Of the servers to join."""
    python: str | None = None
    arguments: Sequence[str] = ()
    shares_device: bool = True
    """Whether the actor trains on the same one."""
    run_folder: Path = Path()
    timeout: float = 3600


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """What an engine is made from."""

    config: Any
    """The model's Hugging Face config."""
    dtype: torch.dtype
    batch_size: int
    """The most sequences to generate at a time."""
    description: Path | None = None
    """A folder with the model's tokenizer."""
    quantization: str | None = None
    """The format of the weights that it will be given."""
    server: ServerOptions = ServerOptions()


class Engine(Protocol):
    """A copy of the policy that generates. It has no weights until it is given the actor's."""

    def __init__(self, spec: EngineSpec) -> None: ...

    def load(self, buckets: Iterable[Weights]) -> None:
        """Take all the weights."""

    def generate(self, jobs: Sequence[Job], sampling: Sampling) -> list[Sample]:
        """A sample for each job, in order."""

    def rest(self) -> None:
        """Give up what memory it can. It generates again only after the next `load`."""


def by_group(
    jobs: Sequence[Job], count: int, ask_all: Callable[[list[list[Job]]], list[list[Sample]]]
) -> list[Sample]:
    """Deal jobs to `count` engines by their group, and put the samples back in the jobs' order."""
    shares: list[list[Job]] = [[] for _ in range(count)]
    for job in jobs:
        shares[job.group % count].append(job)
    answers = [iter(samples) for samples in ask_all(shares)]
    return [next(answers[job.group % count]) for job in jobs]


def engine_class(name: str) -> type[Engine]:
    """The engine that `rollout.engine` names."""
    return pkgutil.resolve_name(ENGINES[name])
