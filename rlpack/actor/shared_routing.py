"""Megatron's router losses and expert bias on a shared batch, which count a row for each sample.

The router is shown its logits with each row repeated for all the samples that it stands for. That
is only one number for each expert, and whatever Megatron then counts or averages comes out as it
does without sharing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rlpack.packing.arrays import boundaries, upload
from rlpack.packing.packed import Packed


def count_each_sample(gpt: Any) -> None:
    """Prepare a model's routers. Its state is unchanged, and so are its other calls."""
    for layer in gpt.decoder.layers:
        router = getattr(layer.mlp, "router", None)
        if router is None or isinstance(router.routing, _Repeating):
            continue
        shards = gpt.pg_collection.tp if gpt.config.sequence_parallel else None
        router.routing = _Repeating(router.routing, shards)
        layer.register_forward_pre_hook(router.routing.enter_layer, with_kwargs=True)


class _Copies(NamedTuple):
    rows: Tensor
    """The row that each copy is of."""
    first: Tensor
    """Each row's first copy."""


class _Repeating:
    """Stands in for a router's `routing`."""

    def __init__(self, stock: Callable[..., tuple[Tensor, Tensor]], shards: Any) -> None:
        self._stock = stock
        self._shards = shards
        self._copies: _Copies | None = None

    def enter_layer(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """A pipeline has several micro-batches alive, so each layer call looks its own up."""
        context = getattr(kwargs.get("packed_seq_params"), "rlpack", None)
        is_counted = context is not None and context.packed.shared and layer.training
        self._copies = self._copies_of(context.packed) if is_counted and context else None

    def __call__(
        self, logits: Tensor, padding_mask: Tensor | None = None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        copies = self._copies
        if copies is None or padding_mask is None:
            return self._stock(logits, padding_mask=padding_mask, **options)
        padding_mask = padding_mask.reshape(-1, 1)[copies.rows]
        probs, chosen = self._stock(logits[copies.rows], padding_mask=padding_mask, **options)
        return probs[copies.first], chosen[copies.first]

    def _copies_of(self, packed: Packed) -> _Copies:
        index = packed.index
        samples = np.bincount(index.rows, minlength=index.total)[index.shards[packed.cp_rank]]
        if self._shards is not None:
            samples = np.split(samples, self._shards.size())[self._shards.rank()]
        counts = np.maximum(samples, 1)  # padding is routed too, and its mask keeps it uncounted
        rows = np.arange(len(counts)).repeat(counts)
        return _Copies(upload(rows, packed.device), upload(boundaries(counts)[:-1], packed.device))
