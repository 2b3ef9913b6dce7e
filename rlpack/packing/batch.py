"""A mini-batch to score: checked once on the host, then cut into packed micro-batches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlpack.packing.arrays import Bools, Ints, ranges, upload
from rlpack.packing.cost import Cost
from rlpack.packing.index_map import IndexMap
from rlpack.packing.packed import Packed
from rlpack.packing.planner import Plan, plan
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.ragged import Ragged
from rlpack.packing.spec import Spec, check_layout


@dataclass(frozen=True, kw_only=True)
class Packing:
    """How a model wants its batches."""

    spec: Spec = Spec()
    layout: str = "thd"
    share_prefix: bool = True
    max_tokens: int | None = None
    """Padded rows of a micro-batch on one rank. None: 8,192, or as many as the longest sample needs."""
    cost: Cost = Cost()

    def __post_init__(self) -> None:
        check_layout(self.layout)

    def budget(self, lengths: Ints) -> int:
        """`max_tokens`, or its default for samples of these lengths."""
        if self.max_tokens is not None:
            return self.max_tokens
        return max(8192, self.spec.width(int(lengths.max(initial=0)), 1) // self.spec.cp)


@dataclass(frozen=True, eq=False)
class Request:
    """What to compute on a batch's N tokens."""

    wanted: Bools
    """[N]: the tokens to predict."""
    temperature: float | Tensor
    """One for all, or [N]."""
    fields: Mapping[str, Tensor]
    """[N, ...] inputs of a per-token loss."""

    @classmethod
    def of(
        cls,
        ragged: Ragged,
        response_mask: Tensor | None,
        temperature: float | Tensor = 1.0,
        fields: Mapping[str, Tensor] | None = None,
    ) -> "Request":
        if isinstance(temperature, Tensor) and temperature.dim() > 0:
            temperature = ragged.tokens(temperature, "temperature")
        wanted = ragged.predicted(response_mask)
        check_temperature(temperature, wanted)
        return cls(
            wanted,
            temperature,
            {name: ragged.tokens(x, name) for name, x in (fields or {}).items()},
        )

    def select(self, tokens: Ints, device: torch.device) -> "Request":
        def take(x: Tensor) -> Tensor:
            return (x[upload(tokens, x.device)] if x.dim() else x).to(device, non_blocking=True)

        temperature = (
            take(self.temperature) if isinstance(self.temperature, Tensor) else self.temperature
        )
        return Request(
            self.wanted[tokens], temperature, {name: take(x) for name, x in self.fields.items()}
        )


def check_ids(ids: Ints, vocab_size: int) -> None:
    if (wrong := (ids < 0) | (ids >= vocab_size)).any():
        raise ValueError(f"input_ids holds {ids[wrong][0]}, outside the vocabulary of {vocab_size}")


def check_temperature(temperature: float | Tensor, used: Bools | slice = slice(None)) -> None:
    values = np.asarray(
        temperature.detach().float().cpu() if isinstance(temperature, Tensor) else temperature
    )
    values = values[used] if values.ndim else values[None]
    if (wrong := ~(np.isfinite(values) & (values > 0))).any():
        raise ValueError(f"temperature must be positive and finite, got {values[wrong][0]}")


@dataclass(frozen=True, eq=False)
class MicroBatch:
    packed: Packed
    request: Request
    tokens: Ints
    """The mini-batch's number for each of this micro-batch's tokens."""


class Batch:
    """Raises for every fault in its input, and does so alike on every rank."""

    def __init__(
        self, input_ids: Tensor, attention_mask: Tensor | None, packing: Packing, vocab_size: int
    ) -> None:
        self.packing, self.ragged = packing, Ragged.of(input_ids, attention_mask)
        self.ids = self.ragged.ids(input_ids).astype(np.int64, copy=False)
        check_ids(self.ids, vocab_size)
        self.share = packing.share_prefix and packing.layout == "thd"

    def plan(self, dp: int = 1, multiple_of: int = 1) -> Plan:
        packing, lengths = self.packing, self.ragged.lengths
        max_tokens = packing.budget(lengths)
        samples = PrefixTree.of(self.ids, lengths, packing.cost) if self.share else lengths
        return plan(
            samples,
            packing.spec,
            max_tokens,
            dp,
            packing.layout,
            multiple_of=multiple_of,
            cost=packing.cost,
        )

    def micro_batches(
        self, batches: list[list[int]], request: Request, device: torch.device, cp_rank: int = 0
    ) -> Iterator[MicroBatch]:
        spec, layout, cost = self.packing.spec, self.packing.layout, self.packing.cost
        for samples in batches:
            ragged = Ragged(self.ragged.lengths[samples])
            tokens = ranges(self.ragged.starts[samples], ragged.lengths)
            ids = self.ids[tokens]
            if self.share:
                index = IndexMap.shared(PrefixTree.of(ids, ragged.lengths, cost), spec)
            else:
                index = (IndexMap.thd if layout == "thd" else IndexMap.bshd)(ragged.lengths, spec)
            packed = Packed(upload(ids, device), ragged, index, layout, cp_rank)
            yield MicroBatch(packed, request.select(tokens, device), tokens)
