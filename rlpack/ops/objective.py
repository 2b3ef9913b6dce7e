"""What a loss tells the code that runs it. `rlpack.rl.losses` has the built-in ones.

The head forms its gradient a chunk of rows at a time, and a rank sees only its own tokens. So a
loss says which of two forms it has, and that decides what it is called on.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Terms:
    """What an objective returns."""

    loss: Tensor
    """[n] from a `TokenObjective`, a scalar from a `SampleObjective`. Losses are summed."""
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    """Values for each token, or one for the sample. A run logs the mean of each."""


class Loss(NamedTuple):
    """The result of a pass with a loss."""

    loss: Tensor
    """A scalar: the sum over tokens or samples."""
    log_probs: Tensor
    """In the form of the batch, detached."""
    entropy: Tensor
    """Likewise."""


class Objective(ABC):
    """A loss and what it needs. Derive from `TokenObjective` or `SampleObjective`."""

    whole_samples: bool

    @property
    def fields(self) -> tuple[str, ...]:
        """The per-token inputs that a training run must pass to `evaluate`, by name."""
        return ()

    @property
    def needs_every_sample(self) -> bool:
        """Whether a sample with no advantage still has a gradient. If not, a run skips it."""
        return True

    @abstractmethod
    def evaluate(self, *outputs: Any, **fields: Any) -> Terms:
        """The loss and its metrics. It may be called on any tokens more than once.

        Args:
            outputs: fp32 [n] each: an actor's log-probs and entropy, or a critic's values.
            fields: [n, ...] each, for the same tokens.
        """

    def __call__(self, *outputs: Tensor, **fields: Any) -> Tensor:
        """The loss alone."""
        return self.evaluate(*outputs, **fields).loss

    def terms(self, *outputs: Tensor, **fields: Any) -> Terms:
        """What rlpack runs: `evaluate`, unless a subclass has put its loss in `__call__`."""
        if type(self).__call__ is Objective.__call__:
            return self.evaluate(*outputs, **fields)
        return Terms(self(*outputs, **fields))


class TokenObjective(Objective):
    """A loss in which each token has a term of its own, which no other token changes.

    `evaluate` gets any tokens in any order, and returns a loss for each. This is the faster
    form: the head needs three matrix products.
    """

    whole_samples = False


class SampleObjective(Objective):
    """A loss over whole samples, such as GSPO's.

    `evaluate` gets the trained tokens of one sample, in order, and returns that sample's loss.
    Logits still exist only a chunk at a time, at the price of a fourth matrix product.
    """

    whole_samples = True


LossFunction = Callable[..., Tensor]
"""An `Objective`, or a function with the arguments of `evaluate` that gives each token's loss."""


@dataclass(frozen=True)
class _PlainFunction(TokenObjective):
    function: LossFunction

    def evaluate(self, *outputs: Tensor, **fields: Tensor) -> Terms:
        return Terms(self.function(*outputs, **fields))


def as_objective(loss_fn: LossFunction) -> Objective:
    """An objective as it is, and a plain function as a loss for each token."""
    return loss_fn if isinstance(loss_fn, Objective) else _PlainFunction(loss_fn)


class KnownSlopes(TokenObjective):
    """Stands in for any loss whose slope in each output is already known. Its value is 0."""

    def evaluate(self, *outputs: Tensor, slopes: Tensor) -> Terms:
        """`slopes` is [n, outputs]."""
        stacked = torch.stack(outputs, dim=1)
        return Terms(((stacked - stacked.detach()) * slopes).sum(1))


class MetricSums:
    """Running sums of objectives' metrics, which can be joined over chunks and ranks."""

    def __init__(self) -> None:
        self._sums: dict[str, Any] = {}
        self._counts: dict[str, int] = {}

    def add(self, metrics: Mapping[str, Tensor]) -> None:
        """Count each entry of each tensor. The sums stay on their device until `to_host`."""
        for name, values in metrics.items():
            values = torch.as_tensor(values).detach()
            self._add(name, values.float().sum(), values.numel())

    def join(self, other: "MetricSums") -> None:
        """Count all that `other` has counted."""
        for name, total in other._sums.items():
            self._add(name, total, other._counts[name])

    def to_host(self) -> None:
        """Turn the sums into plain numbers, so that they can travel between processes."""
        self._sums = {name: float(total) for name, total in self._sums.items()}

    def means(self) -> dict[str, float]:
        """The mean of each metric that has an entry."""
        counted = [name for name, count in self._counts.items() if count]
        return {name: float(self._sums[name]) / self._counts[name] for name in counted}

    def _add(self, name: str, total: Any, count: int) -> None:
        self._sums[name] = self._sums.get(name, 0) + total
        self._counts[name] = self._counts.get(name, 0) + count
