"""What a caller wants computed on a batch's tokens, checked once on the host."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rlpack.errors import InputError
from rlpack.packing.arrays import Bools, Ints, upload
from rlpack.packing.packed import Packed
from rlpack.packing.ragged import Ragged


@dataclass(frozen=True, eq=False)
class Request:
    """What to compute on a batch's N tokens."""

    wanted: Bools
    """[N]: the tokens to predict."""
    temperature: float | Tensor = 1.0
    """One for all, or [N]."""
    fields: Mapping[str, Tensor] = field(default_factory=dict)
    """[N, ...] inputs of a loss."""

    @classmethod
    def of(
        cls,
        ragged: Ragged,
        response_mask: Tensor | None,
        temperature: float | Tensor = 1.0,
        fields: Mapping[str, Tensor] | None = None,
    ) -> "Request":
        """Read a caller's tensors.

        Args:
            ragged: Where the batch's tokens lie.
            response_mask: 0/1 in the batch's form. None wants every token but a sample's first.
            temperature: A number, or a tensor in a form that a field may have.
            fields: Each in the batch's form, or [B] or [B, 1] with a value for each sample, or
                one number for all.

        Raises:
            InputError: A shape does not fit, a temperature is not positive, or a tensor requires
                a gradient, which it would not get.
        """
        wanted = ragged.predicted(response_mask)
        if isinstance(temperature, Tensor):
            _refuse_gradient(temperature, "temperature")
            if temperature.dim() > 0:
                temperature = _for_each_token(ragged, temperature, "temperature")
        check_temperature(temperature, wanted)

        token_fields = {}
        for name, given in (fields or {}).items():
            values = torch.as_tensor(given)
            _refuse_gradient(values, name)
            token_fields[name] = _for_each_token(ragged, values, name)
        return cls(wanted, temperature, token_fields)

    @property
    def has_token_temperatures(self) -> bool:
        """Whether each token has a temperature of its own."""
        return isinstance(self.temperature, Tensor) and self.temperature.dim() > 0

    def select(self, tokens: Ints, device: torch.device) -> "Request":
        """The request for some of the tokens, with its tensors on `device`."""

        def take(values: Tensor) -> Tensor:
            if values.dim() > 0:
                values = values[upload(tokens, values.device)]
            return values.to(device, non_blocking=True)

        temperature = self.temperature
        if isinstance(temperature, Tensor):
            temperature = take(temperature)
        fields = {name: take(values) for name, values in self.fields.items()}
        return Request(self.wanted[tokens], temperature, fields)


def _refuse_gradient(values: Tensor, name: str) -> None:
    if values.requires_grad and torch.is_grad_enabled():
        raise InputError(
            f"{name} requires a gradient, but only the model gets one: pass {name}.detach()"
        )


def _for_each_token(ragged: Ragged, values: Tensor, name: str) -> Tensor:
    """[N, ...] from a value for each token, for each sample, or for the whole batch."""
    samples = len(ragged.lengths)
    if values.is_nested:
        return ragged.tokens(values, name)
    if values.dim() == 0:
        return values.expand(int(ragged.starts[-1]))
    if values.shape == (samples,):
        values = values[:, None]
    if values.shape[:2] == (samples, 1):
        sample_of_token = np.arange(samples).repeat(ragged.lengths)
        return values[upload(sample_of_token, values.device), 0]
    if values.dim() > 1 and len(values) == 1:
        values = values.expand(samples, *values.shape[1:])
    return ragged.tokens(values, name)


def check_ids(ids: Ints, vocab_size: int) -> None:
    """Raise an `InputError` for a token id that the model does not have."""
    wrong = (ids < 0) | (ids >= vocab_size)
    if wrong.any():
        raise InputError(f"input_ids holds {ids[wrong][0]}, outside the vocabulary of {vocab_size}")


def check_temperature(temperature: float | Tensor, used: Bools) -> None:
    """Raise an `InputError` unless the temperature of each `used` token is positive and finite."""
    if isinstance(temperature, Tensor):
        values = temperature.detach().float().cpu().numpy()
    else:
        values = np.asarray(temperature)
    values = values[used] if values.ndim else values[None]
    wrong = ~(np.isfinite(values) & (values > 0))
    if wrong.any():
        raise InputError(f"temperature must be positive and finite, got {values[wrong][0]}")


@dataclass(frozen=True, eq=False)
class Targets:
    """The n tokens that a micro-batch predicts on all its ranks, sample after sample."""

    tokens: Ints
    """[n]: their numbers in the caller's batch."""
    places: Ints
    """[n]: the row that predicts each, among all context-parallel shards laid end to end."""
    predictions: Ints
    """[n]: equal for tokens that share both that row and their label."""
    labels: Tensor
    """[n]: their ids."""
    sample_starts: Ints
    """[samples + 1]: each sample's first one, then n."""
    request: Request
    """For just these tokens."""

    @classmethod
    def of(cls, packed: Packed, request: Request) -> "Targets":
        """For a micro-batch of whole samples. Token t is predicted from the row of token t - 1."""
        tokens = np.flatnonzero(request.wanted)
        return cls(
            tokens=tokens,
            places=packed.index.places[tokens - 1],
            predictions=packed.index.rows[tokens],
            labels=packed.token_ids[upload(tokens, packed.device)],
            sample_starts=tokens.searchsorted(packed.ragged.starts),
            request=request.select(tokens, packed.device),
        )
