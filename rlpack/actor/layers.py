"""The layers that a model is made of: Transformer Engine's, or Megatron's with rlpack's kernels.

Both go in through Megatron's layer specs.
"""

from typing import Any

import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor, nn

from rlpack.actor.attention import RunAttention
from rlpack.actor.compat.model import expert_submodules
from rlpack.actor.mixers.delta_net import DeltaNet
from rlpack.actor.mixers.gated import GatedAttention
from rlpack.actor.mixers.latent import LatentAttention
from rlpack.actor.norm import RMSNorm
from rlpack.actor.options import ModelOptions
from rlpack.models.family import DELTA_NET, Attention, Family
from rlpack.ops.fp8_blocks import BLOCK
from rlpack.ops.fp8_linear import fp8_linear
from rlpack.ops.layers import swiglu
from rlpack.packing.recipes import RECIPES
from rlpack.packing.spec import round_up

AMAX_HISTORY_STEPS = 1024
MIXERS: dict[Attention, type] = {Attention.GATED: GatedAttention, Attention.LATENT: LatentAttention}


def backend_settings(options: ModelOptions, has_experts: bool) -> dict[str, Any]:
    """`TransformerConfig` fields. Megatron enters a recipe's autocast around the layers itself."""
    if not options.uses_te:
        # The flag only means an activation that takes gate and up together, as ours does.
        return {"transformer_impl": "local", "use_te_activation_func": True}

    settings: dict[str, Any] = {"moe_grouped_gemm": has_experts, "bias_activation_fusion": True}
    if options.fp8 == "nvfp4":
        settings |= {"fp4": "e2m1", "fp4_recipe": options.fp8}
    elif options.fp8:
        # With one scale for a whole tensor, gradients need E5M2's range.
        formats = "hybrid" if RECIPES[options.fp8].whole_tensor_scale else "e4m3"
        settings |= {"fp8": formats, "fp8_recipe": options.fp8}
    if options.fp8 == "delayed":
        settings |= {"fp8_amax_history_len": AMAX_HISTORY_STEPS, "fp8_amax_compute_algo": "max"}
    return settings


def layer_spec(config: Any, family: Family, options: ModelOptions, vp_stage: int | None) -> Any:
    """What `GPTModel` builds its layers from, for a `TransformerConfig`."""
    if options.uses_te:
        return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            num_experts=config.num_moe_experts,
            moe_grouped_gemm=config.moe_grouped_gemm,
            qk_layernorm=config.qk_layernorm,
        )

    first = get_transformer_layer_offset(config, vp_stage)
    layers = range(first, first + get_num_layers_to_build(config, vp_stage))
    specs = [_local_layer(config, family, layer, options.fp8 is not None) for layer in layers]
    return TransformerBlockSubmodules(layer_specs=specs, layer_norm=RMSNorm)


def _local_layer(config: Any, family: Family, layer: int, fp8: bool) -> Any:
    """The spec of one layer, counted in the whole model."""
    source = config.rlpack_source
    has_experts = family.experts is not None and layer >= family.experts(source).dense_layers
    experts = config.num_moe_experts if has_experts else None
    kernels = _Kernels(fp8)
    spec = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=experts, normalization="RMSNorm")
    parts = spec.submodules
    parts.input_layernorm = RMSNorm
    parts.pre_mlp_layernorm = RMSNorm
    parts.mlp = gpt_layer_specs.get_mlp_module_spec_for_backend(
        kernels, experts, moe_grouped_gemm=False, use_te_activation_func=True
    )

    is_recurrent = family.has_delta_net and source.layer_types[layer] == DELTA_NET
    mixer = DeltaNet if is_recurrent else MIXERS.get(family.attention)
    if mixer is not None:
        parts.self_attention = ModuleSpec(module=mixer, params={"fp8": fp8})
        return spec

    attention = parts.self_attention.submodules
    attention.linear_qkv = kernels.column_parallel_linear()
    attention.linear_proj = kernels.row_parallel_linear()
    attention.core_attention = RunAttention
    attention.q_layernorm = RMSNorm if config.qk_layernorm else None
    attention.k_layernorm = attention.q_layernorm
    return spec


class _Kernels(LocalSpecProvider):
    """Megatron's plain back end, with rlpack's SwiGLU and FP8 products."""

    def __init__(self, fp8: bool) -> None:
        super().__init__()
        self.fp8 = fp8

    def column_parallel_linear(self) -> type:
        return _Fp8ColumnLinear if self.fp8 else tensor_parallel.ColumnParallelLinear

    def row_parallel_linear(self) -> type:
        return _Fp8RowLinear if self.fp8 else tensor_parallel.RowParallelLinear

    def activation_func(self) -> type:
        return SwiGLU

    def grouped_mlp_modules(self, *args: Any) -> Any:
        """Megatron names its own linear layers here, whatever the back end has."""
        experts = super().grouped_mlp_modules(*args)
        modules = expert_submodules(experts)
        modules.linear_fc1 = self.column_parallel_linear()
        modules.linear_fc2 = self.row_parallel_linear()
        return experts


class SwiGLU(nn.Module):
    """The activation, by Megatron's fused kernel on a GPU."""

    def __init__(self, config: Any) -> None:
        super().__init__()

    def forward(self, gate_and_up: Tensor) -> Tensor:
        return swiglu(gate_and_up, _fused_swiglu if gate_and_up.is_cuda else None)


def _fused_swiglu(gate_and_up: Tensor) -> Tensor:
    return bias_swiglu_impl(gate_and_up, bias=None)


class _Fp8Product:
    """Replaces the matrix product of Megatron's parallel linear layers."""

    tp_group: Any
    is_expert: bool

    def _forward_impl(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, **how: Any
    ) -> Tensor:
        if how["sequence_parallel"]:
            input = tensor_parallel.gather_from_sequence_parallel_region(input, group=self.tp_group)
        elif how["allreduce_dgrad"]:
            input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=self.tp_group)

        if self.is_expert:  # no packing can align the tokens that a router sends to an expert
            rows = len(input)
            padding = round_up(max(rows, 1), BLOCK) - rows
            output = fp8_linear(F.pad(input, (0, 0, 0, padding)), weight)[:rows]
        else:
            output = fp8_linear(input, weight)
        return output if bias is None else output + bias


class _Fp8ColumnLinear(_Fp8Product, tensor_parallel.ColumnParallelLinear):
    pass


class _Fp8RowLinear(_Fp8Product, tensor_parallel.RowParallelLinear):
    pass
