"""What rlpack's mixers have in common: their place in a Megatron layer, and their matrices."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from rlpack.actor.attention import Context, context_of
from rlpack.ops.fp8_linear import fp8_linear


class Matrix(nn.Module):
    """A linear layer without a bias, that talks to no other rank."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, fp8: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape, dtype=dtype))
        self.product = fp8_linear if fp8 else F.linear

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.weight)


class Mixer(nn.Module):
    """A `self_attention` for Megatron's layer specs. Each tensor-parallel rank has some heads.

    Args:
        config: A `TransformerConfig` that `transformer_config` made.
        pg_collection: The model's process groups.
        fp8: Whether the large products are in FP8.
    """

    attn_mask_type = AttnMaskType.causal

    def __init__(self, config: Any, *, pg_collection: Any, fp8: bool, **_: Any) -> None:
        super().__init__()
        self.config = config
        self.groups = pg_collection
        self.ranks: int = pg_collection.tp.size()
        self._fp8 = fp8
        self.build(config.rlpack_source)

    def build(self, source: Any) -> None:
        """Make the weights that this Hugging Face config describes."""
        raise NotImplementedError

    def mix(self, hidden: Tensor, params: Any) -> Tensor:
        """This rank's part of the output for all rows, from the layer's input [S, B, hidden]."""
        raise NotImplementedError

    def forward(
        self, hidden: Tensor, *_: Any, packed_seq_params: Any = None, **__: Any
    ) -> tuple[Tensor, None]:
        """The output, and no bias."""
        part = self.mix(hidden, packed_seq_params)
        group = self.groups.tp
        if self.config.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(part, group), None
        return tensor_parallel.reduce_from_tensor_model_parallel_region(part, group), None

    def matrix(self, outputs: int, inputs: int, keeps_precision: bool = False) -> Matrix:
        """One of this rank's own matrices."""
        fp8 = self._fp8 and not keeps_precision
        return Matrix((outputs, inputs), self.config.params_dtype, fp8)

    def for_own_heads(self, x: Tensor) -> Tensor:
        """All rows of x [S, B, ...], whose gradient adds up over the ranks' heads."""
        if self.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(x, group=self.groups.tp)
        return tensor_parallel.copy_to_tensor_model_parallel_region(x, self.groups.tp)

    def context(self, all_rows: Tensor, params: Any) -> Context:
        """The micro-batch that these [S, B, ...] belong to."""
        return context_of(all_rows, params, self.config.rlpack_rope, self.groups.cp)
