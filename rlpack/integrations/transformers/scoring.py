"""Log-probs from one packed call of a transformers model.

The model is called as a whole, once, so DDP and FSDP see an ordinary forward pass. For the length
of that call its attention backend and its LM head are rlpack's.
"""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rlpack.errors import InputError
from rlpack.integrations.transformers.checking import NEEDED, accept, language_model
from rlpack.integrations.transformers.packed_attention import PackedAttention
from rlpack.models.sharing import Part
from rlpack.models.transformers_traits import head_of
from rlpack.ops.chunks import ChunkTable
from rlpack.ops.head import Head, LogProbs
from rlpack.ops.objective import Objective
from rlpack.ops.patching import replaced
from rlpack.ops.scoring import OwnTargets, Scores, score_tokens, score_values, spread
from rlpack.ops.ties import after
from rlpack.packing.arrays import Bools, Ints
from rlpack.packing.packed import preprocess_thd
from rlpack.packing.request import Request, Targets, check_ids
from rlpack.packing.spec import Spec


def log_probs(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    response_mask: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    share_prefix: bool = True,
    spec: Spec = Spec(recipe="none"),
    chunks: ChunkTable | None = None,
) -> LogProbs:
    """Score a batch as one packed micro-batch.

    Args:
        model: A transformers causal LM, or a PEFT, DDP or FSDP wrapper around one.
        input_ids: [B, S], or jagged.
        attention_mask: [B, S], 1 on real tokens. None if there is no padding.
        response_mask: Like `input_ids`, 1 on the tokens to score. None scores all but the first.
        temperature: Divides the logits. A number, or one for each token like `input_ids`.
        share_prefix: Whether to compute common prefixes once. Active dropout turns it off.
        spec: What the packed row is aligned to.
        chunks: How many tokens the head scores at a time.

    Returns:
        Log-probs and entropy in fp32, each like `input_ids` and differentiable. Entry t is for
        token t given those before it, and 0 outside `response_mask`.

    Raises:
        UnsupportedError: rlpack would get this model wrong. See `check`.
        InputError: An argument has the wrong shape or value.
    """
    scorer = Scorer(model, spec, chunks, input_ids.device)
    cost = scorer.accepted.cost if share_prefix and scorer.can_share else False
    packed = preprocess_thd(input_ids, attention_mask, spec, share_prefix=cost)
    request = Request.of(packed.ragged, response_mask, temperature)
    scorer.check_ids(packed.token_ids.cpu().numpy(), request.wanted)

    own = OwnTargets.of(Targets.of(packed, request), packed)
    scores = scorer.score(model, PackedAttention(packed), own)
    token_log_probs, entropy = spread(scores.tokens, scores.values, len(request.wanted)).unbind()
    return LogProbs(packed.ragged.restore(token_log_probs), packed.ragged.restore(entropy))


class Scorer:
    """A model that rlpack has accepted, and how to call it on a micro-batch.

    Raises:
        UnsupportedError: rlpack would get this model wrong.
        InputError: The spec asks for context parallelism.
    """

    outputs: ClassVar[int] = 2
    """How many numbers it gives for a token: the log-prob and the entropy."""
    needs: ClassVar[Part] = NEEDED

    def __init__(
        self, model: nn.Module, spec: Spec, chunks: ChunkTable | None, device: torch.device
    ) -> None:
        if spec.cp != 1:
            raise InputError(
                f"a transformers model has no context parallelism, but cp is {spec.cp}"
            )
        self.lm = language_model(model)
        self.accepted = accept(model, self.lm, spec, device, self.needs)
        self.accepted.warn_of_dropout()
        self.can_share = self.accepted.dropout(active_only=True) is None
        self._layer = head_of(self.lm)
        self._has_own_forward = "forward" in vars(self._layer)
        change = self.accepted.logit_change
        self._head = Head(chunks=chunks, scale=change.scale, cap=change.cap)

    def check_ids(self, ids: Ints, wanted: Bools) -> None:
        """Raise an `InputError` for a token that the model cannot read, or cannot predict."""
        check_ids(ids, self.lm.config.get_text_config(decoder=True).vocab_size)
        if Part.HEAD in self.needs:  # some models read tokens that they cannot write
            check_ids(ids[wanted], self._layer.out_features)

    def score(
        self,
        model: nn.Module,
        attention: PackedAttention,
        own: OwnTargets,
        objective: Objective | None = None,
    ) -> Scores:
        """Call the model, or a wrapper of it, once. With an objective only the loss has a graph."""
        scored: list[Scores] = []

        @torch.compiler.disable  # a compiled model must not trace the NumPy in it
        def head(hidden: Tensor) -> Tensor:
            scores = self._score(hidden[0], own, objective)
            scored.append(scores)
            result = scores.values if scores.loss is None else scores.loss
            return after(result.new_zeros(1, 1, 1), result)  # shaped as logits are

        with self.accepted.calling(attention) as inputs, replaced(self._layer, "forward", head):
            passed = model(**inputs, return_dict=True).logits

        # The model and its wrappers may scale or round what the head returns, so the results go
        # past them. Their hooks must still run, and before the head's backward pass.
        scores = scored.pop()
        if scores.loss is None:
            return replace(scores, values=after(scores.values, passed))
        return replace(scores, values=scores.values.detach(), loss=after(scores.loss, passed))

    def _score(self, hidden: Tensor, own: OwnTargets, objective: Objective | None) -> Scores:
        dtype = _head_dtype(self.lm, self._layer.weight, self._has_own_forward)
        weight = self._layer.weight.to(dtype)
        head = replace(self._head, bias=self._layer.bias)
        return score_tokens(hidden.to(dtype), weight, own, head, objective)


class ValueScorer(Scorer):
    """For a critic: a model for token classification with one label."""

    outputs = 1
    needs = Part.ATTENTION

    def _score(self, hidden: Tensor, own: OwnTargets, objective: Objective | None) -> Scores:
        return score_values(hidden, self._layer.weight, own, objective, self._layer.bias)


def _head_dtype(lm: Any, weight: Tensor, has_own_forward: bool) -> torch.dtype:
    """Autocast's dtype, unless the head was made fp32 on purpose."""
    device_type = weight.device.type
    if not torch.is_autocast_enabled(device_type):
        return weight.dtype
    if weight.dtype == torch.float32:
        # The purpose shows in a narrower body, or in a `forward` that casts, as TRL installs.
        narrower_body = any(parameter.itemsize < weight.itemsize for parameter in lm.parameters())
        if narrower_body or has_own_forward:
            return weight.dtype
    return torch.get_autocast_dtype(device_type)
