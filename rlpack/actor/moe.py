"""Mixtures of experts: chunked expert computation, and router statistics over the whole mini-batch.

A row counts once for each sample that it stands for, so padding counts for nothing and a shared
token for many. With f the share of choices that an expert gets and P its mean probability, the
loss is E * sum(f * P), averaged over layers. f comes from a pass of its own, which leaves a sum
over tokens: its gradient does not depend on ranks, micro-batches or sharing.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlpack.actor.parallel import current_device
from rlpack.ops.chunks import ChunkTable


def chunk_experts(chunks: Sequence[Any], table: ChunkTable) -> None:
    """Keep one chunk of the experts' activations alive at a time, by computing each again in the backward pass."""
    for layer in (layer for gpt in chunks for layer in gpt.decoder.layers):
        layer.mlp.experts.forward = partial(_chunked, layer.mlp.experts.forward, table)


def _chunked(
    stock: Callable[..., Any], table: ChunkTable, rows: Tensor, counts: Tensor, probs: Tensor
) -> Any:
    """`rows` are sorted by expert, and `counts` says how many each has."""
    if (size := table(len(rows))) >= len(rows):
        return stock(rows, counts, probs)
    edges, outputs = torch.nn.functional.pad(counts.cumsum(0), (1, 0)), []
    for index, (part, weights) in enumerate(zip(rows.split(size), probs.split(size), strict=True)):
        inside = edges.clamp(index * size, (index + 1) * size).diff()
        outputs.append(
            checkpoint(stock, part, inside, weights, use_reentrant=False, preserve_rng_state=False)[
                0
            ]
        )
    return torch.cat(outputs), None


class RouterBalance:
    def __init__(self, chunks: Sequence[Any]) -> None:
        self.config, self.tp_group = chunks[0].config, chunks[0].pg_collection.tp
        self.counts: Tensor | None = None
        """While set, [layers, experts] collects this rank's choices."""
        self.slopes: Tensor | None = None
        """While set, [layers, experts] is the loss's slope in each token's probabilities."""
        self._weights = torch.empty(0)
        for layer in (layer for chunk in chunks for layer in chunk.decoder.layers):
            layer.register_forward_pre_hook(self._enter_layer, with_kwargs=True)
            layer.mlp.router.routing = partial(
                self._routing, layer.mlp.router.routing, layer.layer_number - 1
            )

    def zeros(self) -> Tensor:
        shape = (self.config.num_layers, self.config.num_moe_experts)
        return torch.zeros(shape, dtype=torch.int64, device=current_device())

    def slopes_for(self, counts: Tensor, coefficient: float) -> Tensor:
        layers, experts = counts.shape
        choices = counts[0].sum().clamp(min=1).float()
        tokens = choices / self.config.moe_router_topk
        return coefficient * experts / layers * counts / choices / tokens

    def _enter_layer(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self.counts is not None or self.slopes is not None:
            weights = kwargs["packed_seq_params"].rlpack.packed.multiplicity.T
            self._weights = weights.chunk(self.tp_group.size())[self.tp_group.rank()].reshape(-1, 1)

    def _routing(
        self, stock: Callable[..., Any], layer: int, logits: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        probs, chosen = stock(logits, *args, **kwargs)
        if self.counts is not None:
            self.counts[layer] += (chosen * self._weights).sum(0)
        if self.slopes is not None and torch.is_grad_enabled():
            loss = (logits.flatten(0, -2).float().softmax(-1) * self._weights).sum(0) @ self.slopes[
                layer
            ]
            probs = MoEAuxLossAutoScaler.apply(probs, loss)
        return probs, chosen
