"""The packed forward pass on a Megatron model, whether rlpack or the caller built it."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch import Tensor, nn

from rlpack.actor.attention import Context, Extras, RunAttention, convert, keeps_amax_history
from rlpack.actor.compat.head import call_with_head
from rlpack.actor.compat.routers import router_mask
from rlpack.actor.mixers.stock import convert_mixers, is_delta_net
from rlpack.actor.parallel import cuda_calls
from rlpack.actor.shared_routing import count_each_sample
from rlpack.actor.stock_rope import rope_of_model
from rlpack.actor.traits import support_of
from rlpack.errors import InputError
from rlpack.models.sharing import Part
from rlpack.ops.chunks import ChunkTable
from rlpack.ops.head import Head, LogProbs
from rlpack.ops.objective import Loss, LossFunction, as_objective
from rlpack.ops.patching import replaced
from rlpack.ops.scoring import OwnTargets, Scores, score_tokens, spread
from rlpack.ops.whole_loss import WholeLoss
from rlpack.packing.packed import Packed
from rlpack.packing.request import Request, Targets, check_ids

Scorer = Callable[[Tensor, Tensor], Scores]
"""From hidden states [rows, H], in packed order, and the head's weight."""


def actor_forward(
    model: nn.Module,
    packed: Packed,
    response_mask: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
    chunks: ChunkTable | None = None,
    loss_fn: LossFunction | None = None,
    fields: Mapping[str, Tensor] | None = None,
) -> LogProbs | Loss | Tensor:
    """Run a Megatron GPTModel, wrapped or not, on a packed micro-batch.

    Args:
        model: This stage of the model.
        packed: From `preprocess_thd` or `preprocess_bshd`, for this rank.
        response_mask: 0/1, in the form of the batch that was packed: the tokens to score.
        temperature: A number, or a tensor in a form that a field may have.
        vocab_size: The real vocabulary, if the model's is padded.
        chunks: Rows of logits at a time.
        loss_fn: `loss_fn(log_probs, entropy, **fields)` gives each token's loss, or is an
            `Objective`. A loss for each token costs one matrix product less than autograd.
        fields: Its other inputs: [B, S] or jagged, [B] or [B, 1], or one number.

    Returns:
        Log-probs and entropy in the form of the batch: entry t is for token t given those before
        it, and 0 outside `response_mask` and on a sample's first token. They are whole on every
        context-parallel rank, whose gradients add up. With `loss_fn` the result also has this
        rank's part of the `loss`, which alone is differentiable. A stage before the last returns
        its hidden states.

    Raises:
        InputError: The batch does not fit the model, or `loss_fn` ties tokens together.
        UnsupportedError: The model would get this batch wrong.
    """
    gpt = unwrap(model)
    head = head_for(gpt, vocab_size, chunks)
    request = Request.of(packed.ragged, response_mask, temperature, fields)
    if not packed.token_ids.is_cuda:  # on a GPU the check would wait for the device
        check_ids(packed.token_ids.numpy(), head.vocab_size or gpt.vocab_size)
    if not gpt.post_process:
        return run_packed(model, packed)

    groups = gpt.pg_collection
    objective = None if loss_fn is None else as_objective(loss_fn)
    own = OwnTargets.of(Targets.of(packed, request), packed, groups.cp)

    def score(hidden: Tensor, weight: Tensor) -> Scores:
        return score_tokens(hidden.to(weight.dtype), weight, own, head, objective)

    scores = run_scored(model, packed, score)
    outputs = spread(scores.tokens, scores.values, len(request.wanted), groups.cp)
    log_probs, entropy = (packed.ragged.restore(output) for output in outputs)
    if objective is None or scores.loss is None:
        return LogProbs(log_probs, entropy)

    if not objective.whole_samples:
        whole = WholeLoss(objective, request, packed.ragged.starts, outputs.device)
        whole.confirm_per_token(outputs, scores.loss if packed.index.cp == 1 else None)
    return Loss(scores.loss, log_probs, entropy)


def head_for(gpt: Any, vocab_size: int | None = None, chunks: ChunkTable | None = None) -> Head:
    """The head of an unwrapped model. The other arguments are those of `actor_forward`."""
    vocab_size = vocab_size or getattr(gpt.config, "rlpack_vocab_size", gpt.vocab_size)
    return Head(vocab_size=vocab_size, group=gpt.pg_collection.tp, chunks=chunks)


def unwrap(model: Any) -> Any:
    """The model inside Megatron's DDP, FSDP and precision wrappers."""
    while hasattr(model, "module"):
        model = model.module
    return model


def run_packed(
    model: nn.Module, packed: Packed, extras: Extras = Extras(), **options: Any
) -> Tensor:
    """The model's own output for a packed batch. `options` go to its `forward`."""
    gpt = unwrap(model)
    cuda_calls()  # on a CPU, this also redirects Megatron's calls to CUDA
    _check_packing(gpt, packed)
    if gpt.config.num_moe_experts:
        options["padding_mask"] = router_mask(gpt, packed.padding_mask)
    forward = partial(model, packed.input_ids.long(), packed.position_ids, None, **options)

    if not _takes_over_attention(gpt, packed):
        return forward(packed_seq_params=packed.packed_seq_params())
    convert(gpt)
    convert_mixers(gpt)
    if support_of(gpt).obstacle(Part.PIECES) is not None:  # its routers keep statistics
        count_each_sample(gpt)
    context = Context(packed, rope_of_model(gpt), gpt.pg_collection.cp, extras)
    # Stock RoPE restarts in each slot, whatever the positions say.
    with replaced(gpt, "position_embedding_type", "none"):
        return forward(packed_seq_params=context.params())


def run_scored(
    model: nn.Module, packed: Packed, score: Scorer, extras: Extras = Extras()
) -> Scores:
    """Run the last stage with `score` in place of its head.

    What is differentiable leaves through the model's own output, since wrappers such as
    Megatron's FSDP hang their backward hooks there.
    """
    gpt = unwrap(model)
    found: list[Scores] = []

    def head(hidden: Tensor, weight: Tensor) -> Tensor:
        if gpt.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=False, group=gpt.pg_collection.tp
            )
        scores = score(hidden.transpose(0, 1).flatten(0, 1), weight)
        found.append(scores)
        return scores.values.flatten() if scores.loss is None else scores.loss[None]

    output = call_with_head(partial(run_packed, model, packed, extras), gpt, head)
    # Taken out, so that nothing that outlives the call holds on to the graph.
    scores = found.pop()
    if scores.loss is None:
        return dataclasses.replace(scores, values=output.view(scores.values.shape))
    return dataclasses.replace(scores, values=scores.values.detach(), loss=output.sum())


def _check_packing(gpt: Any, packed: Packed) -> None:
    cp_group = gpt.pg_collection.cp
    if (packed.cp_rank, packed.index.cp) != (cp_group.rank(), cp_group.size()):
        raise InputError(
            f"packed as cp_rank {packed.cp_rank} of {packed.index.cp}, "
            f"but is {cp_group.rank()} of {cp_group.size()}"
        )
    width = packed.shape[1]
    if gpt.config.sequence_parallel and width % gpt.config.tensor_model_parallel_size:
        raise InputError(
            f"a width of {width} does not split over tp: pack with sequence_parallel=True and tp"
        )


def _takes_over_attention(gpt: Any, packed: Packed) -> bool:
    """Whether rlpack runs this batch's RoPE and attention. Refuses what would come out wrong."""
    support = support_of(gpt)
    support.require(Part.HEAD)
    if packed.shared:
        support.require(Part.SHARING)
        return True

    kinds = {type(module) for module in gpt.decoder.modules()}
    is_ours = RunAttention in kinds or hasattr(gpt.config, "rlpack_rope")
    is_megatrons = DotProductAttention in kinds
    has_delta_net = any(is_delta_net(layer.self_attention) for layer in gpt.decoder.layers)
    # Megatron's own attention has no THD, and on 0.16 neither has its delta net.
    if is_ours or ((is_megatrons or has_delta_net) and packed.layout == "thd"):
        support.require(Part.ATTENTION)
        return True
    is_wanted = is_megatrons or keeps_amax_history(gpt.config)
    return is_wanted and support.obstacle(Part.ATTENTION) is None
