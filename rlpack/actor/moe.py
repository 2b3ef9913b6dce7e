"""Mixtures of experts: chunked expert computation, and router statistics over a whole mini-batch.

A row counts once for each sample that it stands for, so padding counts for nothing and a shared
token for many. With f the share of choices that an expert gets and P its mean probability, the
loss is E * sum(f * P), averaged over layers. f comes from a pass of its own, which leaves a sum
over tokens: its gradient does not depend on ranks, micro-batches or sharing.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlpack.actor.parallel import current_device
from rlpack.ops.chunks import ChunkTable


def chunk_experts(gpt: Any, table: ChunkTable) -> None:
    """Keep one chunk of expert activations alive, and compute each again for its gradient."""
    for layer in _layers_with_experts(gpt):
        experts = layer.mlp.experts
        experts.forward = partial(_chunked, experts.forward, table)


def _layers_with_experts(gpt: Any) -> list[Any]:
    return [layer for layer in gpt.decoder.layers if hasattr(layer.mlp, "router")]


def _chunked(
    stock: Callable[..., Any], table: ChunkTable, rows: Tensor, counts: Tensor, probs: Tensor
) -> Any:
    """`rows` are sorted by expert, and `counts` says how many each has."""
    size = table(len(rows))
    if size >= len(rows):
        return stock(rows, counts, probs)
    expert_edges = F.pad(counts.cumsum(0), (1, 0))
    outputs = []
    chunks = zip(rows.split(size), probs.split(size), strict=True)
    for index, (chunk_rows, chunk_probs) in enumerate(chunks):
        chunk_counts = expert_edges.clamp(index * size, (index + 1) * size).diff()
        output, _no_bias = checkpoint(
            stock,
            chunk_rows,
            chunk_counts,
            chunk_probs,
            use_reentrant=False,
            preserve_rng_state=False,
        )
        outputs.append(output)
    return torch.cat(outputs), None


class RouterBalance:
    """Counts the routers' choices in one pass, and adds the load-balancing loss to the next."""

    def __init__(self, chunks: Sequence[Any]) -> None:
        self._config = chunks[0].config
        self._tp_group = chunks[0].pg_collection.tp
        self._counts: Tensor | None = None
        self._slopes: Tensor | None = None
        self._samples_of_row = torch.empty(0)
        for gpt in chunks:
            for layer in _layers_with_experts(gpt):
                layer.register_forward_pre_hook(self._enter_layer, with_kwargs=True)
                router = layer.mlp.router
                router.routing = partial(self._routing, router.routing, layer.layer_number - 1)

    def count(self, forward_pass: Callable[[], object]) -> Tensor:
        """[layers, experts]: how often all ranks choose each expert during the call."""
        shape = (self._config.num_layers, self._config.num_moe_experts)
        counts = torch.zeros(shape, dtype=torch.int64, device=current_device())
        self._counts = counts
        try:
            with torch.no_grad():
                forward_pass()
        finally:
            self._counts = None
        dist.all_reduce(counts)
        return counts

    @contextlib.contextmanager
    def balancing(self, counts: Tensor, coefficient: float) -> Iterator[None]:
        """Within this, a backward pass also gets the gradient of the load-balancing loss."""
        experts = counts.shape[1]
        choices = counts.sum(1).max().clamp(min=1).float()
        layers = counts.any(1).sum().clamp(min=1)  # a dense layer has no counts
        tokens = choices / self._config.moe_router_topk
        self._slopes = coefficient * experts / layers * counts / choices / tokens
        try:
            yield
        finally:
            self._slopes = None

    def _enter_layer(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """A pipeline has several micro-batches alive, so each layer call looks its own up."""
        if self._counts is None and self._slopes is None:
            return
        samples_of_row = kwargs["packed_seq_params"].rlpack.packed.multiplicity.T
        own_rows = samples_of_row.chunk(self._tp_group.size())[self._tp_group.rank()]
        self._samples_of_row = own_rows.reshape(-1, 1)

    def _routing(
        self, stock: Callable[..., Any], layer: int, logits: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        probs, chosen = stock(logits, *args, **kwargs)
        if self._counts is not None:
            self._counts[layer] += (chosen * self._samples_of_row).sum(0)
        if self._slopes is not None and torch.is_grad_enabled():
            every_prob = self._probabilities(logits.flatten(0, -2).float())
            loss = (every_prob * self._samples_of_row).sum(0) @ self._slopes[layer]
            probs = MoEAuxLossAutoScaler.apply(probs, loss)
        return probs, chosen

    def _probabilities(self, logits: Tensor) -> Tensor:
        if self._config.moe_router_score_function == "sigmoid":
            return F.normalize(logits.sigmoid(), p=1, dim=-1)
        return logits.softmax(-1)
