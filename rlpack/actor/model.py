"""Build this rank's part of a Megatron GPTModel from a Hugging Face config."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state as mpu
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import nn

from rlpack.actor import backends, families, mapping
from rlpack.actor.attention import convert
from rlpack.actor.moe import chunk_experts
from rlpack.actor.options import Build
from rlpack.actor.parallel import cuda_calls, current_device
from rlpack.packing.spec import round_up


def _transformer_config(hf: Any, build: Build) -> TransformerConfig:
    parallel, experts, on_gpu = build.parallel, families.expert_count(hf), torch.cuda.is_available()
    options = (
        backends.te_settings(build.fp8, bool(experts))
        if build.uses_te
        else {"transformer_impl": "local"}
    )
    if experts:
        options |= {
            "num_moe_experts": experts,
            "moe_ffn_hidden_size": hf.moe_intermediate_size,
            "moe_router_topk": hf.num_experts_per_tok,
            "moe_router_pre_softmax": not hf.norm_topk_prob,
            "moe_router_load_balancing_type": "none",  # see RouterBalance
            "moe_router_dtype": "fp32",
        }
    if build.recompute:
        options |= {
            "recompute_granularity": "full",
            "recompute_method": "uniform",
            "recompute_num_layers": 1,
        }
    config = TransformerConfig(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        ffn_hidden_size=hf.intermediate_size,
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        kv_channels=families.head_dim(hf),
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        qk_layernorm=hf.model_type.startswith("qwen3"),
        add_qkv_bias=hf.model_type == "qwen2",
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=F.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=build.dtype,
        pipeline_dtype=build.dtype,
        bf16=build.dtype == torch.bfloat16,
        use_cpu_initialization=not on_gpu,
        perform_initialization=False,
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None,
        context_parallel_size=parallel.cp,
        expert_model_parallel_size=parallel.ep,
        sequence_parallel=parallel.sequence_parallel,
        variable_seq_lengths=True,
        batch_p2p_comm=parallel.vpp == 1,
        overlap_p2p_comm=parallel.vpp
        > 1,  # without it, two interleaved stages mix up their messages
        moe_token_dispatcher_type="alltoall",
        calculate_per_token_loss=True,  # gradients are summed over ranks and micro-batches, never averaged
        **options,
    )
    config.rlpack_rope, config.rlpack_vocab_size = families.rope(hf), hf.vocab_size
    return config


def build_chunks(hf: Any, build: Build, critic: bool = False) -> list[GPTModel]:
    """One model for each of this rank's pipeline chunks, with weights not yet loaded."""
    config, chunks = _transformer_config(hf, build), []
    stages: list[int | None] = [*range(build.parallel.vpp)] if build.parallel.vpp > 1 else [None]
    for stage in stages:
        with cuda_calls():
            gpt = GPTModel(
                config,
                backends.layers(config, build, stage),
                vocab_size=round_up(hf.vocab_size, build.parallel.tp),
                max_sequence_length=hf.max_position_embeddings,
                pre_process=mpu.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
                post_process=mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
                share_embeddings_and_output_weights=hf.tie_word_embeddings and not critic,
                position_embedding_type="none",  # RoPE is applied in the attention, by position
                vp_stage=stage,
                pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            )
        if critic and gpt.post_process:
            gpt.output_layer = nn.Linear(hf.hidden_size, 1, bias=False, dtype=build.dtype)
            gpt.output_layer.gather_output = False  # newer Megatrons ask every output layer
            nn.init.zeros_(gpt.output_layer.weight)
        chunks.append(gpt.to(current_device()))
    for shard in mapping.shards(chunks):
        if (
            shard.axis is not None
        ):  # Megatron marks only what it initialises, and its gradient norm reads the mark
            vars(shard.parameter).update(tensor_model_parallel=True, partition_dim=shard.axis)
    if build.uses_te:
        for gpt in chunks:
            convert(gpt)
    else:
        backends.install_kernels(chunks, build)
    if config.num_moe_experts and build.expert_chunks:
        chunk_experts(chunks, build.expert_chunks)
    return chunks
