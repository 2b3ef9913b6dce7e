"""What rlpack needs of one of verl's engines."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from rlpack.ops.stepping import AnyLoss
from rlpack.packing.batch import Work
from rlpack.packing.schedule import Packing


class Engine(ABC):
    """One rank of an actor, a reference policy or a critic.

    Making one raises an `UnsupportedError` if the engine must stay on verl's own passes.
    """

    def __init__(self, engine: Any) -> None:
        self.verl = engine
        self.is_critic = engine.model_config.model_type == "value_model"

    device: torch.device
    sequence_ranks: int
    """How many ranks split each micro-batch by rows."""

    @abstractmethod
    def packing(self, max_tokens: int) -> Packing:
        """How to lay a batch out, for this budget on each rank."""

    @abstractmethod
    def loss_scale(self, work: Work) -> float:
        """What to multiply verl's loss by, so that the gradient comes out as verl's would."""

    @abstractmethod
    def run(self, work: Work, loss: AnyLoss | None) -> Tensor:
        """[outputs, N] on every rank. With a loss, its gradient is added too."""

    def has_outputs(self) -> bool:
        """Whether verl expects results from this rank."""
        return True
