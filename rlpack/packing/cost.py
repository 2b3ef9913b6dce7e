"""What a micro-batch costs, in units of one token's pass through the linear layers."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlpack.packing.arrays import Bools, Floats, Ints
from rlpack.packing.layer_work import LayerWork
from rlpack.packing.pieces import Piece

CALL_MULTIPLY_ADDS = 16e6
"""One more attention call takes about as long as this many multiply-adds."""
MERGE_MULTIPLY_ADDS = 64
"""Merging one number of its result takes about as long as this many."""

# Small layers are bound by memory, so their tokens are dearer than their arithmetic says. These
# caps keep sharing from looking too costly beside them.
MAX_BRANCH = 16
MAX_MERGE = 0.05

CPU_ROWS = 2048
"""A CPU is no faster with more in a micro-batch."""
EXCESS_ROW = 0.15
"""What a row past `enough` adds. Large tensors miss the caches, and are mapped anew each time."""

# Estimates for an H100, from its bandwidths and the kernels' published speeds. None is fitted.
GPU_LAUNCH = 512
GPU_SHARED_ATTENTION = 0.4
GPU_GATHER_FOR_A_RANK = 0.03


@dataclass(frozen=True, kw_only=True)
class Cost:
    """A model of work, which balances ranks and decides which prefixes are worth sharing.

    The unit is one token's pass through the linear layers. The defaults describe a dense model
    with a hidden size of 2,048.

    Args:
        attention: One query attending to one key, over the layers that see a whole sample.
        windowed: The same over the layers that have a window.
        window: The most keys that a query sees in those.
        branch: The extra attention call that a shared prefix needs.
        merge: Joining that call's result, for each token behind the prefix.
        enough: The THD rows that keep the device busy. The planner goes past them only where that
            saves rows, since a larger micro-batch otherwise only takes memory. None fills every
            micro-batch to its budget.
        launch: What a micro-batch costs whatever its size, such as adding to every gradient.
        shared_attention: The share by which a micro-batch's attention slows down once anything in
            it is shared, because it leaves the plain kernel.
        gather: Under context parallelism, gathering one key of such a micro-batch, where plain
            attention would pass it round a ring while it computes.
    """

    attention: float = 1 / 12288
    windowed: float = 0.0
    window: int | None = None
    branch: float = 4.0
    merge: float = 0.01
    enough: int | None = None
    launch: float = 32.0
    shared_attention: float = 0.0
    gather: float = 0.0

    @classmethod
    def of(cls, *, hidden: int, ffn: int, heads: int, kv_heads: int, head_dim: int) -> "Cost":
        """Derive the costs from the shape of one layer.

        Args:
            hidden: The hidden size.
            ffn: The MLP's inner size. For a mixture of experts, add up a token's active experts.
            heads: The number of query heads.
            kv_heads: The number of key and value heads.
            head_dim: The size of a head.

        Returns:
            The costs of that layer, with `enough` unset.
        """
        shape = LayerWork.of(
            hidden=hidden, ffn=ffn, heads=heads, kv_heads=kv_heads, head_dim=head_dim
        )
        return cls._of_work(shape)

    @classmethod
    def from_config(cls, config: Any) -> "Cost":
        """Derive the costs from a model's configuration.

        Args:
            config: A Hugging Face config or a Megatron `TransformerConfig`. Experts, windows,
                latent attention and recurrent layers count for what they cost.

        Returns:
            The costs of its average layer, with `enough` unset.

        Raises:
            AttributeError: It has no `hidden_size` or no `num_attention_heads`.
        """
        return cls._of_work(LayerWork.from_config(config))

    @classmethod
    def _of_work(cls, work: LayerWork) -> "Cost":
        output_width = (work.pair + work.windowed_pair) / 2
        return cls(
            attention=work.pair / work.token,
            windowed=work.windowed_pair / work.token,
            window=work.window,
            branch=min(CALL_MULTIPLY_ADDS / work.token, MAX_BRANCH),
            merge=min(MERGE_MULTIPLY_ADDS * output_width / work.token, MAX_MERGE),
        )

    def __call__(self, lengths: Ints) -> Floats:
        """Price causal sequences.

        Args:
            lengths: [B]: the tokens in each.

        Returns:
            [B]: the cost of each.
        """
        # On average a token attends to half of its sequence.
        sizes = lengths.astype(float)
        price = (1 + self.attention / 2 * sizes) * sizes
        if self.window is not None:
            past_window = np.maximum(sizes - self.window, 0)
            price += self.windowed / 2 * (sizes**2 - past_window**2)
        return price

    def on_device(self, is_gpu: bool, cp: int = 1) -> "Cost":
        """Add what depends on the device.

        Args:
            is_gpu: Whether the model runs on a GPU, and not a CPU.
            cp: The number of context-parallel ranks.
        """
        if not is_gpu:
            return replace(self, enough=CPU_ROWS)
        gather = GPU_GATHER_FOR_A_RANK * cp if cp > 1 else 0.0
        return replace(
            self, launch=GPU_LAUNCH, shared_attention=GPU_SHARED_ATTENTION, gather=gather
        )

    @property
    def taxes_sharing(self) -> bool:
        """Whether sharing anything makes the rest of a micro-batch dearer."""
        return self.shared_attention > 0 or self.gather > 0

    def of_piece(self, piece: Piece, rows: int, cp: int = 1) -> float:
        """Price the forward and backward pass of a micro-batch that pads to this many rows."""
        ends = piece.starts + piece.lengths
        own_work = self(ends) - self(ends - piece.own)
        attention = float((own_work - piece.own).sum())
        price = self.launch + rows + attention
        if self.enough is not None:
            price += EXCESS_ROW * max(rows - self.enough * cp, 0)
        if piece.common.any() or piece.starts.any():
            keys = rows + int(piece.starts.max())
            price += self.shared_attention * attention + self.gather * keys
        return price

    def gains(self, piece: Piece) -> bool:
        """Whether these samples together cost no more with their sharing than without it."""
        shared = self.of_piece(piece, int(piece.own.sum()))
        return shared <= self.of_piece(piece.unshared(), int(piece.lengths.sum()))

    def pays(self, prefix: Ints, lengths: Ints) -> Bools:
        """Decide which prefixes to share.

        Args:
            prefix: [B]: the leading tokens that each sample could share.
            lengths: [B]: the tokens in each sample, its prefix included.

        Returns:
            [B]: whether sharing saves more than it adds.
        """
        saved = self(prefix)
        added = self.branch + self.merge * (lengths - prefix)
        return saved > added


ALWAYS_SHARE = Cost(branch=0, merge=0, launch=0)
"""Shares every common prefix, however short."""
