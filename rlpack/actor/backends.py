"""The layers that a model is made of: Transformer Engine's, or Megatron's own with rlpack's kernels."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from torch import Tensor, nn

from rlpack.actor.attention import RunAttention
from rlpack.actor.options import Build
from rlpack.ops.fp8_blocks import BLOCK
from rlpack.ops.fp8_linear import fp8_linear
from rlpack.ops.layers import rms_norm, swiglu


def te_settings(fp8: str | None, experts: bool) -> dict[str, Any]:
    """TransformerConfig fields. Megatron enters the recipe's autocast around the layers by itself."""
    settings: dict[str, Any] = {"moe_grouped_gemm": experts, "bias_activation_fusion": True}
    if fp8 == "nvfp4":
        return settings | {"fp4": "e2m1", "fp4_recipe": fp8}
    if fp8:  # with one scale for a whole tensor, gradients need E5M2's range
        settings |= {
            "fp8": "hybrid" if fp8 in ("delayed", "tensorwise") else "e4m3",
            "fp8_recipe": fp8,
        }
    return settings | (
        {"fp8_amax_history_len": 1024, "fp8_amax_compute_algo": "max"} if fp8 == "delayed" else {}
    )


def layers(config: Any, build: Build, vp_stage: int | None) -> Any:
    experts = config.num_moe_experts
    if build.uses_te:
        return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            num_experts=experts,
            moe_grouped_gemm=config.moe_grouped_gemm,
            qk_layernorm=config.qk_layernorm,
        )
    spec = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=experts, normalization="RMSNorm")
    layer, attention = spec.submodules, spec.submodules.self_attention.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
    if experts:  # so that checkpoints name this norm as Transformer Engine's layers do
        del layer.sharded_state_dict_keys_map["pre_mlp_layernorm."]
    attention.core_attention = RunAttention
    attention.q_layernorm = attention.k_layernorm = RMSNorm if config.qk_layernorm else None
    return TransformerBlockSubmodules(
        layer_specs=[spec] * get_num_layers_to_build(config, vp_stage), layer_norm=RMSNorm
    )


def install_kernels(chunks: list[Any], build: Build) -> None:
    """The torch back end's SwiGLU and FP8 products, in layers that are already built."""
    chunks[0].config.use_te_activation_func = True  # an activation that takes both halves
    fused = partial(bias_swiglu_impl, bias=None) if torch.cuda.is_available() else None
    for module in (module for gpt in chunks for module in gpt.decoder.modules()):
        if isinstance(module, MLP):
            module.activation_func = partial(swiglu, fused=fused)
        if build.fp8 and isinstance(
            module, tensor_parallel.ColumnParallelLinear | tensor_parallel.RowParallelLinear
        ):
            module._forward_impl = partial(_fp8_product, module.tp_group, module.is_expert)


class RMSNorm(nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        vars(self.weight)["sequence_parallel"] = (
            config.sequence_parallel
        )  # Megatron then sums its gradient over tp

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def _fp8_product(
    group: Any, expert: bool, *, input: Tensor, weight: Tensor, bias: Tensor | None, **how: Any
) -> Tensor:
    if how["sequence_parallel"]:
        input = tensor_parallel.gather_from_sequence_parallel_region(input, group=group)
    elif how["allreduce_dgrad"]:
        input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=group)
    if expert:  # no packing can align the tokens that a router sends to an expert
        out = fp8_linear(
            F.pad(input, (0, 0, 0, -len(input) % BLOCK if len(input) else BLOCK)), weight
        )[: len(input)]
    else:
        out = fp8_linear(input, weight)
    return out if bias is None else out + bias
