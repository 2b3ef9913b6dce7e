"""A mini-batch to score: checked once on the host, then cut into packed micro-batches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rlpack.errors import InputError
from rlpack.packing.arrays import Bools, Ints, boundaries, ranges, upload
from rlpack.packing.cost import Cost
from rlpack.packing.index_map import IndexMap
from rlpack.packing.packed import Packed
from rlpack.packing.planner import Plan, plan
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.ragged import Ragged
from rlpack.packing.spec import Spec, check_layout

DEFAULT_BUDGET = 8192


@dataclass(frozen=True, kw_only=True)
class Packing:
    """How a model wants its batches."""

    spec: Spec = Spec()
    layout: str = "thd"
    share_prefix: bool = True
    max_tokens: int | None = None
    """Padded rows of a micro-batch on one rank. None: 8,192, or what the longest sample needs."""
    cost: Cost = Cost()
    micro_batch_multiple: int = 1
    """An interleaved pipeline takes its micro-batches in groups."""

    def __post_init__(self) -> None:
        check_layout(self.layout)

    @property
    def shares(self) -> bool:
        """Whether common prefixes are stored once."""
        return self.share_prefix and self.layout == "thd"

    def budget(self, lengths: Ints) -> int:
        """`max_tokens`, or its default for samples of these lengths."""
        if self.max_tokens is not None:
            return self.max_tokens
        longest = int(lengths.max(initial=0))
        return max(DEFAULT_BUDGET, self.spec.width(longest, 1) // self.spec.cp)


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
class MicroBatch:
    """What one forward pass runs."""

    packed: Packed
    request: Request
    tokens: Ints
    """The batch's number for each of this micro-batch's tokens."""


@dataclass(frozen=True, eq=False)
class Batch:
    """Samples end to end on the host, and how they are to be packed."""

    ids: Ints
    """[N]."""
    lengths: Ints
    """[B]."""
    packing: Packing

    def plan(self, dp: int = 1) -> Plan:
        """Deal the samples to `dp` ranks and their micro-batches."""
        packing = self.packing
        samples: Ints | PrefixTree = self.lengths
        if packing.shares:
            samples = PrefixTree.of(self.ids, self.lengths, packing.cost)
        return plan(
            samples,
            packing.spec,
            packing.budget(self.lengths),
            dp,
            packing.layout,
            multiple_of=packing.micro_batch_multiple,
            cost=packing.cost,
        )

    def micro_batches(
        self, members: list[list[int]], request: Request, device: torch.device, cp_rank: int = 0
    ) -> Iterator[MicroBatch]:
        """Pack each list of samples in turn, as its turn comes."""
        starts = boundaries(self.lengths)
        for samples in members:
            lengths = self.lengths[samples]
            tokens = ranges(starts[samples], lengths)
            ids = self.ids[tokens]
            index = self._index_map(ids, lengths)
            layout = self.packing.layout
            packed = Packed(upload(ids, device), Ragged(lengths), index, layout, cp_rank)
            yield MicroBatch(packed, request.select(tokens, device), tokens)

    def _index_map(self, ids: Ints, lengths: Ints) -> IndexMap:
        spec = self.packing.spec
        if self.packing.shares:
            return IndexMap.shared(PrefixTree.of(ids, lengths, self.packing.cost), spec)
        if self.packing.layout == "thd":
            return IndexMap.thd(lengths, spec)
        return IndexMap.bshd(lengths, spec)


@dataclass(frozen=True, eq=False)
class Work:
    """What one data-parallel rank is to compute."""

    batch: Batch
    micro_batches: list[list[int]]
    """The samples of each, by their number in `batch`. Every rank has as many."""
    request: Request
