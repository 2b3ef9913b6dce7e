"""What the recurrence kernels have in common."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlpack.packing.arrays import Ints


class Operands(NamedTuple):
    """As `Recurrence.gated_delta` takes them. Mamba 2 has no `beta`."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor | None = None


@dataclass(eq=False)
class Sequences:
    """Sequences that lie end to end."""

    lengths: Ints
    """Longest first. None is 0."""
    device: torch.device
    needs_states: bool
    """Whether anything starts from their final states."""
    kernel_state: dict[str, Any] = field(default_factory=dict)
    """What a kernel derives from the rest, kept for the next layer."""


Scan = Callable[[Operands, Sequences, Tensor | None], tuple[Tensor, Tensor | None]]
"""From each sequence's first state, or zeros, to the output and each one's final state.

States are [sequences, heads, key width, value width], in at least fp32.
"""
