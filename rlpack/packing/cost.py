"""What a micro-batch costs, in units of one token's pass through the linear layers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from rlpack.packing.arrays import Bools, Ints


@dataclass(frozen=True, kw_only=True)
class Cost:
    """The defaults describe a dense model with a hidden size of 2,048."""

    attention: float = 1 / 12288
    """One query attending to one key."""
    branch: float = 4.0
    """The extra attention call that a shared prefix needs."""
    merge: float = 0.01
    """Joining that call's result, for each token behind the prefix."""
    enough: int | None = None
    """THD rows that keep the device busy. A larger micro-batch only takes memory, unless it saves rows."""

    @classmethod
    def of(cls, *, hidden: int, ffn: int, heads: int, kv_heads: int, head_dim: int) -> "Cost":
        """From one layer's shape. For a mixture of experts, `ffn` adds up a token's active experts."""
        linear = hidden * (2 * (heads + kv_heads) * head_dim + 3 * ffn)
        # A call takes about as long as 16M multiply-adds, and merging a number as long as 64.
        # Small layers are bound by memory, so their tokens are dearer than their arithmetic says.
        branch, merge = min(16e6 / linear, 16), min(64 * heads * head_dim / linear, 0.05)
        return cls(attention=2 * heads * head_dim / linear, branch=branch, merge=merge)

    @classmethod
    def from_config(cls, config: Any) -> "Cost":
        """From a Hugging Face config or a Megatron TransformerConfig."""
        hidden, heads = config.hidden_size, config.num_attention_heads

        def read(*names: str, default: int) -> int:
            return next(
                (value for name in names if (value := getattr(config, name, None))), default
            )

        ffn = read("ffn_hidden_size", "intermediate_size", default=4 * hidden)
        if read("num_moe_experts", "num_experts", default=0):
            ffn = read("moe_ffn_hidden_size", "moe_intermediate_size", default=ffn)
            ffn *= read("moe_router_topk", "num_experts_per_tok", default=1)
        kv_heads = read("num_query_groups", "num_key_value_heads", default=heads)
        head_dim = read("kv_channels", "head_dim", default=hidden // heads)
        return cls.of(hidden=hidden, ffn=ffn, heads=heads, kv_heads=kv_heads, head_dim=head_dim)

    def __call__(self, lengths: Ints) -> npt.NDArray[np.float64]:
        """The cost of causal sequences of these lengths."""
        return (1 + self.attention / 2 * lengths.astype(float)) * lengths

    def pays(self, prefix: Ints, lengths: Ints) -> Bools:
        """Whether sharing each sample's prefix saves more than it adds."""
        return self(prefix) > self.branch + self.merge * (lengths - prefix)


ALWAYS_SHARE = Cost(branch=0, merge=0)
