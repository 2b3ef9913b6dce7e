"""Build this rank's part of a Megatron GPTModel from a Hugging Face config."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state as mpu
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import nn

from rlpack.actor import layers, mapping
from rlpack.actor.attention import convert
from rlpack.actor.compat import model as compat
from rlpack.actor.last_layer import allow_fewer_rows
from rlpack.actor.moe import chunk_experts
from rlpack.actor.options import ModelOptions
from rlpack.actor.parallel import cuda_calls, current_device
from rlpack.models.family import experts_of, family_of, head_dim, rope_of
from rlpack.packing.spec import round_up


def build_chunks(config: Any, options: ModelOptions, value_head: bool) -> list[GPTModel]:
    """One model for each of this rank's pipeline chunks, with weights not yet loaded.

    Args:
        config: A Hugging Face config that `options.check` has accepted.
        options: The layout, the precision and the back end.
        value_head: Whether the model ends in a critic's head, and not an LM's.
    """
    with compat.without_notices():
        megatron_config = transformer_config(config, options)
    text = config.get_text_config()
    parallel = options.parallel
    vp_stages = range(parallel.vpp) if parallel.interleaved else [None]
    chunks = []
    for vp_stage in vp_stages:
        with cuda_calls():
            gpt = GPTModel(
                megatron_config,
                layers.layer_spec(megatron_config, family_of(config), options, vp_stage),
                vocab_size=round_up(text.vocab_size, parallel.tp),
                max_sequence_length=text.max_position_embeddings,
                pre_process=mpu.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
                post_process=mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
                share_embeddings_and_output_weights=config.tie_word_embeddings and not value_head,
                position_embedding_type="none",  # RoPE is applied in the attention, by position
                vp_stage=vp_stage,
                pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            )
        if value_head and gpt.post_process:
            gpt.output_layer = _value_head(text.hidden_size, options.dtype)
        if options.uses_te:
            convert(gpt)
        if gpt.post_process:
            allow_fewer_rows(gpt)
        if options.recompute:
            compat.keep_gradients_behind_frozen_embedding(gpt)
        if megatron_config.num_moe_experts and options.expert_chunks:
            chunk_experts(gpt, options.expert_chunks)
        chunks.append(gpt.to(current_device()))

    for parameter, layout in mapping.layouts(chunks, family_of(config).names).items():
        if layout.split_axis is not None:
            compat.mark_as_split(parameter, layout.split_axis)
    return chunks


def transformer_config(config: Any, options: ModelOptions) -> TransformerConfig:
    """Megatron's description of the model that a Hugging Face config describes."""
    family = family_of(config)
    text = config.get_text_config()
    parallel = options.parallel
    megatron_config = TransformerConfig(
        num_layers=text.num_hidden_layers,
        hidden_size=text.hidden_size,
        ffn_hidden_size=getattr(text, "intermediate_size", None),
        num_attention_heads=text.num_attention_heads,
        num_query_groups=text.num_key_value_heads,
        kv_channels=head_dim(text),
        normalization="RMSNorm",
        layernorm_epsilon=text.rms_norm_eps,
        layernorm_zero_centered_gamma=family.centered_norms,
        qk_layernorm=family.qk_norm,
        add_qkv_bias=family.qkv_bias,
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=F.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=options.dtype,
        pipeline_dtype=options.dtype,
        bf16=options.dtype == torch.bfloat16,
        use_cpu_initialization=not torch.cuda.is_available(),
        perform_initialization=False,
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.vpp if parallel.interleaved else None,
        context_parallel_size=parallel.cp,
        expert_model_parallel_size=parallel.ep,
        sequence_parallel=parallel.sequence_parallel,
        variable_seq_lengths=True,
        # Gradients are summed over ranks and micro-batches, never averaged.
        calculate_per_token_loss=True,
        **compat.required_settings(parallel.interleaved),
        **layers.backend_settings(options, has_experts=family.experts is not None),
        **_expert_settings(config),
        **_recompute_settings(options),
    )
    megatron_config.rlpack_rope = rope_of(config)
    megatron_config.rlpack_vocab_size = text.vocab_size
    megatron_config.rlpack_source = text
    return megatron_config


def _expert_settings(config: Any) -> dict[str, Any]:
    experts = experts_of(config)
    if experts is None:
        return {}
    settings = {
        "num_moe_experts": experts.count,
        "moe_ffn_hidden_size": experts.width,
        "moe_router_topk": experts.per_token,
        "moe_router_pre_softmax": not experts.normalized,
        "moe_router_load_balancing_type": "none",  # see RouterBalance
        "moe_router_dtype": "fp32",
        "moe_shared_expert_intermediate_size": experts.shared_width or None,
        "moe_shared_expert_gate": experts.has_shared_gate,
    }
    if experts.biased is None:
        return settings
    return settings | {
        "moe_router_score_function": "sigmoid",
        "moe_router_topk_scaling_factor": experts.biased.scale,
        "moe_router_num_groups": experts.biased.groups,
        "moe_router_group_topk": experts.biased.groups_per_token,
    }


def _recompute_settings(options: ModelOptions) -> dict[str, Any]:
    if not options.recompute:
        return {}
    return {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    }


def _value_head(hidden_size: int, dtype: torch.dtype) -> nn.Linear:
    head = nn.Linear(hidden_size, 1, bias=False, dtype=dtype)
    nn.init.zeros_(head.weight)
    compat.mark_as_output_layer(head)
    return head
