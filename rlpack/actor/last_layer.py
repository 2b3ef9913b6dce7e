"""The last layer needs every row's key and value, but the rest only for rows that predict a token.

So its attention answers just those rows, and the residual is cut down to them. The output
projection, the MLP and the final norm then run on what is left.
"""

from collections.abc import Callable
from math import lcm
from typing import Any

import numpy as np
from torch import Tensor

from rlpack.packing.arrays import Ints, upload
from rlpack.packing.recipes import RECIPES
from rlpack.packing.spec import round_up

# A shorter gap is computed, since leaving it out would cost attention another call.
SHORTEST_GAP = 32
# With more of the rows needed, copying them costs what leaving out the rest saves.
LARGEST_SHARE = 0.95


def rows_to_compute(needed: Ints, rows: int, shards: int, fp8: str | None) -> Ints | None:
    """This rank's rows for the last layer, ascending, or None for all.

    Args:
        needed: The rows that predict a token.
        rows: How many this context-parallel rank has.
        shards: Sequence-parallel shards, which must keep equally many rows each.
        fp8: The recipe, whose alignment they must keep.
    """
    is_kept = np.zeros(rows, bool)
    is_kept[needed] = True
    kept = np.flatnonzero(is_kept)
    distances = np.diff(kept)
    for gap in np.flatnonzero((distances > 1) & (distances <= SHORTEST_GAP)):
        is_kept[kept[gap] : kept[gap + 1]] = True

    by_shard = is_kept.reshape(shards, -1)
    recipe = RECIPES[fp8 or "none"]
    # At least one row, which keeps the layer in the graph for the gradient of its keys.
    count = max(int(by_shard.sum(1).max()), 1)
    count = round_up(count, lcm(recipe.product_rows, recipe.shard_rows))
    if count > LARGEST_SHARE * by_shard.shape[1]:
        return None
    for shard in by_shard:
        shard[np.flatnonzero(~shard)[: count - shard.sum()]] = True
    return np.flatnonzero(is_kept)


def allow_fewer_rows(gpt: Any) -> None:
    """Let the model's last layer follow `Extras.last_rows`."""
    layer = gpt.decoder.layers[-1]
    shards = gpt.pg_collection.tp if gpt.config.sequence_parallel else None
    residual = _Residual(layer.self_attn_bda, shards)
    layer.self_attn_bda = residual
    layer.register_forward_pre_hook(residual.enter_layer, with_kwargs=True)
    block = layer.self_attention
    vars(getattr(block, "core_attention", block))["rlpack_is_last"] = True


class _Residual:
    """Stands in for Megatron's factory of the function that adds the attention's output."""

    def __init__(self, stock: Callable[..., Callable[..., Tensor]], shards: Any) -> None:
        self._stock = stock
        self._shards = shards
        self._rows: Ints | None = None

    def enter_layer(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        context = getattr(kwargs.get("packed_seq_params"), "rlpack", None)
        self._rows = None if context is None else context.extras.last_rows

    def __call__(self, training: bool, fused: bool) -> Callable[..., Tensor]:
        add = self._stock(training, fused)

        def add_to_fewer_rows(output: Any, residual: Tensor, dropout: float) -> Tensor:
            return add(output, self._select(residual), dropout)

        return add_to_fewer_rows

    def _select(self, residual: Tensor) -> Tensor:
        rows = self._rows
        if rows is None:
            return residual
        if self._shards is not None:
            by_shard = rows.reshape(self._shards.size(), -1)
            rows = by_shard[self._shards.rank()] % len(residual)
        return residual.index_select(0, upload(rows, residual.device))
