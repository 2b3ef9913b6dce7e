"""An update of a transformers model in pieces, so that any batch fits any budget."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from rlpack.actor.gradients import Gradients
from rlpack.integrations.transformers.passes import Passes
from rlpack.integrations.transformers.scoring import Scorer
from rlpack.ops.chunks import ChunkTable
from rlpack.ops.objective import KnownSlopes, Loss, LossFunction, Objective, as_objective
from rlpack.ops.whole_loss import WholeLoss
from rlpack.packing.batch import Batch, Work
from rlpack.packing.ragged import Ragged
from rlpack.packing.ranks import from_every_rank
from rlpack.packing.request import Request
from rlpack.packing.schedule import Packing
from rlpack.packing.spec import Spec


def backward(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    response_mask: Tensor | None,
    loss_fn: LossFunction,
    fields: Mapping[str, Tensor] | None = None,
    *,
    max_tokens: int | None = None,
    temperature: float | Tensor = 1.0,
    share_prefix: bool = True,
    spec: Spec = Spec(recipe="none"),
    chunks: ChunkTable | None = None,
) -> Loss:
    """Add the gradient of a loss over the response tokens, as `Actor.backward` does.

    A prefix is computed once, however many micro-batches its samples fill. Under DDP or FSDP every
    rank calls this with a batch of its own, and the wrapper averages the gradients as usual.

    Args:
        model: A transformers causal LM, or a PEFT, DDP or FSDP wrapper around one.
        input_ids: [B, S], or jagged, on the model's device.
        attention_mask: [B, S], 1 on real tokens. None if there is no padding.
        response_mask: Like `input_ids`, 1 on the tokens to train on. None takes all but the first.
        loss_fn: `loss_fn(log_probs, entropy, **fields)` gives each token's loss from [n] tensors,
            or is an `Objective`. It is called several times, also on trial values.
        fields: Its other inputs, each in the form of the batch, [B] or [B, 1], or a number.
        max_tokens: The most rows alive at a time. None: 8,192, or the longest sample.
        temperature: Divides the logits. A number, or a tensor in a form that a field may have.
        share_prefix: Whether to compute common prefixes once. Active dropout turns it off.
        spec: What each micro-batch is aligned to.
        chunks: How many tokens the head scores at a time.

    Returns:
        This rank's summed loss, log-probs and entropy, all detached.

    Raises:
        UnsupportedError: rlpack would get this model wrong. See `check`.
        InputError: An argument has the wrong shape or value.
    """
    device = input_ids.device
    scorer = Scorer(model, spec, chunks, device)
    passes = Passes(model, scorer, device)
    ragged = Ragged.of(input_ids, attention_mask)
    ids = ragged.ids(input_ids).astype(np.int64, copy=False)
    request = Request.of(ragged, response_mask, temperature, fields)
    scorer.check_ids(ids, request.wanted)

    packing = Packing(
        spec=spec,
        share_prefix=share_prefix and scorer.can_share,
        max_tokens=max_tokens,
        cost=scorer.accepted.cost.on_device(device.type != "cpu"),
        lockstep=passes.is_sharded,
    )
    work = Batch(ids, ragged.lengths, packing).work(request, training=True)
    loss, outputs = _update(passes, work, as_objective(loss_fn), device)
    log_probs, entropy = (ragged.restore(output) for output in outputs)
    return Loss(loss, log_probs, entropy)


def _update(
    passes: Passes, work: Work, objective: Objective, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The loss and [2, N] outputs, by whichever way gives this objective's true gradient."""
    whole = WholeLoss(objective, work.request, work.batch.starts, device)
    needs_two = not objective.whole_samples and not whole.seems_per_token(Scorer.outputs)
    if passes.is_sharded:
        needs_two = any(from_every_rank(needs_two))

    # FSDP sums gradients itself, in the dtype of its policy.
    sums = Gradients([] if passes.is_sharded else passes.model.parameters())
    with sums.summing():
        if needs_two:
            _, outputs = passes.run(work.forward_only(), None)
            loss, _, slopes = whole.slopes(outputs)
            passes.run(replace(work, request=slopes), KnownSlopes())
        else:
            loss, outputs = passes.run(work, objective)
            if not objective.whole_samples:
                whole.confirm_per_token(outputs, loss)
    passes.average(work)
    return loss, outputs
