"""What the attention kernels have in common."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rlpack.ops.runs import Runs
from rlpack.packing.arrays import Ints, upload

SEEDS = 2**62


class Operands(NamedTuple):
    """[rows, heads, width] each, or their gradients."""

    query: Tensor
    key: Tensor
    value: Tensor


class Softmax(NamedTuple):
    """How the products of queries and keys become weights."""

    scale: float
    cap: float | None = None
    dropout: float = 0.0
    seed: int = 0
    """Lets the backward pass drop what the forward pass dropped."""

    @classmethod
    def of(cls, scale: float, cap: float | None, dropout: float) -> "Softmax":
        """With dropout, the seed is drawn from the host's generator."""
        seed = int(torch.randint(SEEDS, (), device="cpu")) if dropout else 0
        return cls(scale, cap, dropout, seed)


class Kernel(Protocol):
    """A module that computes attention."""

    def forward(self, operands: Operands, runs: Runs, softmax: Softmax) -> tuple[Tensor, Tensor]:
        """The output [rows, heads, width], and its log-sum-exp [rows, heads] in at least fp32."""

    def backward(
        self,
        operands: Operands,
        runs: Runs,
        softmax: Softmax,
        out: Tensor,
        lse: Tensor,
        d_out: Tensor,
    ) -> Operands:
        """The operands' gradients."""


def padded_to(width: int, x: Tensor) -> Tensor:
    """x [..., at most `width`] with columns of zeros, which change no product."""
    if x.shape[-1] == width:
        return x
    return pad(x, (0, width - x.shape[-1]))


def upload_int32(array: Ints, device: torch.device) -> Tensor:
    """Indices in the dtype that GPU kernels take."""
    return upload(array.astype(np.int32), device)


def cut_like(gradients: Operands, operands: Operands) -> Operands:
    """The gradients of padded operands, without the padding."""
    pairs = zip(gradients, operands, strict=True)
    return Operands(*(gradient[..., : x.shape[-1]] for gradient, x in pairs))
