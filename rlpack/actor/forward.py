"""The packed forward pass on a Megatron model, whether rlpack or the caller built it."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core import __version__ as megatron_version
from megatron.core import tensor_parallel
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from rlpack.actor.attention import Context, RunAttention, convert, is_te
from rlpack.actor.parallel import cuda_calls
from rlpack.ops.chunks import ChunkTable
from rlpack.ops.head import Head, LogProbs
from rlpack.ops.layers import Rope
from rlpack.ops.patching import replaced
from rlpack.ops.scoring import TokenLoss, score_tokens, spread
from rlpack.packing.batch import Request, check_ids
from rlpack.packing.packed import Packed

vars(moe_utils).setdefault(
    "te_general_gemm", None
)  # 0.16 reads it, but defines it only with Transformer Engine

# Config fields, and the values under which rlpack's head, its attention, and a shared prefix are exact.
HEAD_NEEDS: dict[str, tuple[Any, ...]] = {
    "mtp_num_layers": (None, 0),
    "use_mup": (False,),
    "defer_embedding_wgrad_compute": (False,),
    "final_logit_softcapping": (None,),
}
ATTENTION_NEEDS: dict[str, tuple[Any, ...]] = {
    "window_size": (None,),
    "softmax_type": ("vanilla",),
    "multi_latent_attention": (False,),
    "experimental_attention_variant": (None,),
    "no_rope_freq": (None,),
    "qk_clip": (False,),
    "attn_logit_softcapping": (None,),
    "fused_single_qkv_rope": (False,),
    "cuda_graph_impl": ("none",),
}
SHARING_NEEDS: dict[str, tuple[Any, ...]] = {
    "moe_expert_capacity_factor": (None,),
    "moe_input_jitter_eps": (None,),
}
SHARING_NEEDS_IN_TRAINING: dict[str, tuple[Any, ...]] = {
    "hidden_dropout": (0,),
    "moe_z_loss_coeff": (None, 0),
    "moe_router_enable_expert_bias": (False,),
}


class Loss(NamedTuple):
    loss: Tensor
    log_probs: Tensor
    entropy: Tensor


def unwrap(model: Any) -> Any:
    while hasattr(model, "module"):
        model = model.module
    return model


def _unmet(config: Any, needs: Mapping[str, tuple[Any, ...]]) -> str | None:
    wrong = (
        name for name, allowed in needs.items() if getattr(config, name, allowed[0]) not in allowed
    )
    return next((f"{name}={getattr(config, name)!r}" for name in wrong), None)


def head_obstacle(gpt: Any) -> str | None:
    """The setting, if any, that keeps rlpack's head from this model."""
    layer = gpt.output_layer if gpt.post_process else None
    plain = type(layer).forward is tensor_parallel.ColumnParallelLinear.forward if layer else True
    if (
        layer and not isinstance(layer, nn.Linear) and (not plain or layer.bias is not None)
    ):  # nn.Linear: a critic
        return f"an output_layer of type {type(layer).__name__} that is not a plain matrix"
    return _unmet(gpt.config, HEAD_NEEDS)


def _attention_obstacle(gpt: Any) -> str | None:
    if gpt.position_embedding_type not in ("none", "rope", "learned_absolute"):
        return f"position_embedding_type={gpt.position_embedding_type!r}"
    if (
        gpt.position_embedding_type == "rope"
        and type(gpt.rotary_pos_emb).__name__ != "RotaryEmbedding"
    ):
        return f"rotary_pos_emb of type {type(gpt.rotary_pos_emb).__name__}"
    for layer in gpt.decoder.layers:
        block = getattr(layer, "self_attention", layer)
        core = getattr(block, "core_attention", block)
        if not (type(core) in (RunAttention, DotProductAttention) or is_te(core)):
            return f"attention of type {type(core).__name__}"
        if block.attn_mask_type not in (AttnMaskType.causal, AttnMaskType.padding_causal):
            return f"attn_mask_type={block.attn_mask_type.name}"
    return _unmet(
        gpt.config, ATTENTION_NEEDS | ({"attention_dropout": (0,)} if gpt.training else {})
    )


def sharing_obstacle(gpt: Any) -> str | None:
    """The setting, if any, under which a shared prefix would change this model's results."""
    config = gpt.config
    needs = SHARING_NEEDS | (SHARING_NEEDS_IN_TRAINING if gpt.training else {})
    if config.num_moe_experts and config.moe_router_load_balancing_type != "none":
        if config.moe_router_load_balancing_type == "sinkhorn":
            return "moe_router_load_balancing_type='sinkhorn'"
        needs |= {"moe_aux_loss_coeff": (0,)} if gpt.training else {}
    return _attention_obstacle(gpt) or _unmet(config, needs)


def _takes_over(gpt: Any, packed: Packed) -> bool:
    """Whether rlpack runs this batch's RoPE and attention. Refuses a batch that the model would get wrong."""
    config = gpt.config
    if why := head_obstacle(gpt):
        raise ValueError(f"rlpack's forward does not implement {why}")
    if (packed.cp_rank, packed.index.cp) != ((cp := gpt.pg_collection.cp).rank(), cp.size()):
        raise ValueError(
            f"packed as cp_rank {packed.cp_rank} of {packed.index.cp}, but is {cp.rank()} of {cp.size()}"
        )
    if config.sequence_parallel and packed.shape[1] % config.tensor_model_parallel_size:
        raise ValueError(
            f"a width of {packed.shape[1]} does not split over tp: pack with sequence_parallel=True and tp"
        )
    if packed.shared and (why := sharing_obstacle(gpt)):
        raise ValueError(
            f"cannot share prefixes on a model with {why}: pack with share_prefix=False"
        )
    cores = [
        type(module)
        for module in gpt.modules()
        if isinstance(module, RunAttention | DotProductAttention)
    ]
    if cores and (why := _attention_obstacle(gpt)):
        if RunAttention in cores or packed.layout == "thd":
            raise ValueError(f"rlpack's attention does not implement {why}")
        return False
    return bool(cores) or packed.shared or hasattr(config, "rlpack_rope")


def _rope(gpt: Any) -> Rope | None:
    if gpt.position_embedding_type != "rope":
        return getattr(gpt.config, "rlpack_rope", None)
    stock = gpt.rotary_pos_emb
    return Rope(
        stock.inv_freq / (stock.seq_len_interpolation_factor or 1),
        interleaved=stock.rotary_interleaved,
    )


def run_packed(model: nn.Module, packed: Packed) -> Tensor:
    """The model's own output for a packed batch."""
    gpt = unwrap(model)
    cuda_calls()  # on a CPU, this also redirects Megatron's calls to CUDA
    arguments = packed.input_ids.long(), packed.position_ids, None
    extra = {"padding_mask": _router_mask(gpt, packed)} if gpt.config.num_moe_experts else {}
    if not _takes_over(gpt, packed):
        return model(*arguments, packed_seq_params=packed.packed_seq_params(), **extra)
    convert(gpt)
    params = Context(packed, _rope(gpt), gpt.pg_collection.cp).params()
    with replaced(gpt, "position_embedding_type", "none"):
        return model(*arguments, packed_seq_params=params, **extra)


def hidden_states(model: nn.Module, packed: Packed) -> tuple[Tensor, Tensor | None]:
    """On the last stage, [rows, H] states in packed order and the head's weight. Else the stage's output and None."""
    gpt, found = unwrap(model), []
    if not gpt.post_process:
        return run_packed(model, packed), None

    def capture(hidden: Tensor, weight: Tensor | None = None, **_: Any) -> tuple[Tensor, None]:
        found.append((hidden, gpt.output_layer.weight if weight is None else weight))
        return hidden[..., :0], None

    with replaced(
        gpt.output_layer, "forward", capture
    ):  # the layer's hooks still run, and gather its weight
        run_packed(model, packed)
    hidden, weight = found.pop()
    if gpt.config.sequence_parallel:
        hidden = tensor_parallel.gather_from_sequence_parallel_region(
            hidden, False, group=gpt.pg_collection.tp
        )
    return hidden.transpose(0, 1).flatten(0, 1), weight


def _router_mask(gpt: Any, packed: Packed) -> Tensor:
    """Megatron cuts the mask for sequence parallelism on the first stage only."""
    if gpt.config.moe_router_enable_expert_bias and tuple(
        map(int, megatron_version.split(".")[:2])
    ) < (0, 20):
        for router in (module for module in gpt.modules() if isinstance(module, TopKRouter)):
            router._apply_expert_bias = partial(_count_real_tokens, router)
    if gpt.pre_process or not gpt.config.sequence_parallel:
        return packed.padding_mask
    return packed.padding_mask.chunk(gpt.pg_collection.tp.size(), 1)[
        gpt.pg_collection.tp.rank()
    ].contiguous()


def _count_real_tokens(
    router: Any, routing_map: Tensor, padding_mask: Tensor | None = None
) -> None:
    """Before 0.20, Megatron's expert bias broadcasts the padding mask along the wrong axis."""
    real = routing_map if padding_mask is None else routing_map & ~padding_mask[:, None]
    type(router)._apply_expert_bias(router, real)


def actor_forward(
    model: nn.Module,
    packed: Packed,
    response_mask: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
    chunks: ChunkTable | None = None,
    loss_fn: TokenLoss | None = None,
    fields: Mapping[str, Tensor] | None = None,
) -> LogProbs | Loss | Tensor:
    """Run a Megatron GPTModel, wrapped or not, on a packed micro-batch.

    Returns log-probs and entropy in the form of the packed input: entry t is for token t given
    those before it, and 0 outside `response_mask` and on a sample's first token. They are whole on
    every context-parallel rank, whose gradients add up. A stage before the last returns its output.

    `loss_fn(log_probs, entropy, **fields)` gives each token's loss. The result then has `loss`,
    the sum over this rank's tokens, which alone is differentiable and costs one product less.
    """
    gpt = unwrap(model)
    vocab_size = vocab_size or getattr(gpt.config, "rlpack_vocab_size", gpt.vocab_size)
    request = Request.of(packed.ragged, response_mask, temperature, fields)
    if not packed.token_ids.is_cuda:  # on a GPU the check would wait for the device
        check_ids(packed.token_ids.numpy(), vocab_size)
    hidden, weight = hidden_states(model, packed)
    if weight is None:
        return hidden
    head = Head(vocab_size=vocab_size, group=gpt.pg_collection.tp, chunks=chunks)
    scores = score_tokens(hidden.to(weight.dtype), weight, packed, request, head, loss_fn)
    values = spread(scores.tokens, scores.values, len(request.wanted), gpt.pg_collection.cp)
    result = LogProbs(*map(packed.ragged.restore, torch.unbind(values)))
    return result if scores.loss is None else Loss(scores.loss, *result)
