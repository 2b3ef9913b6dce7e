"""verl's FSDP engines, 1 and 2, whose models come from transformers."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput
from verl.utils.device import get_device_id

from rlpack.errors import UnsupportedError
from rlpack.integrations.notices import first_that_holds
from rlpack.integrations.transformers.checking import language_model
from rlpack.integrations.transformers.passes import Passes
from rlpack.integrations.transformers.scoring import Scorer, ValueScorer
from rlpack.integrations.verl.engine import Engine
from rlpack.ops.patching import replaced
from rlpack.ops.stepping import AnyLoss
from rlpack.packing.batch import Work
from rlpack.packing.schedule import Packing
from rlpack.packing.spec import Spec

STRATEGIES = ("fsdp", "fsdp2")  # other engines derive from the same class


class FsdpEngine(Engine):
    """With LoRA, Ulysses or fused kernels too."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        _check_settings(engine)
        self.device = torch.device(get_device_id())
        self.sequence_ranks = engine.ulysses_sequence_parallel_size
        bucket = engine.pad_to_length_bucket if engine.pad_to_length else 1
        self._spec = Spec(recipe="none", total_multiple=math.lcm(self.sequence_ranks, bucket))

        kind = ValueScorer if self.is_critic else Scorer
        with self._calling():
            self._scorer = kind(engine.module, self._spec, None, self.device)
        dropout = self._scorer.accepted.dropout(active_only=True)
        if dropout is not None:
            raise UnsupportedError(str(dropout))
        ulysses = engine.ulysses_parallel_group
        self._passes = Passes(engine.module, self._scorer, self.device, ulysses)

    def packing(self, max_tokens: int) -> Packing:
        cost = self._scorer.accepted.cost.on_device(self.device.type != "cpu")
        return Packing(
            spec=self._spec,
            max_tokens=self._spec.total(max_tokens * self.sequence_ranks),
            cost=replace(cost, enough=None),  # each micro-batch gathers all weights again
            lockstep=True,
        )

    def loss_scale(self, work: Work) -> float:
        scale = torch.ones((), device=self.device)
        if self.verl.scaler is not None:
            # Scaling a tensor, unlike asking for the scale, also sets the scaler up.
            scale = self.verl.scaler.scale(scale)
        # FSDP averages over the Ulysses ranks too, whose gradients are parts of one.
        return self.sequence_ranks * float(scale)

    def run(self, work: Work, loss: AnyLoss | None) -> Tensor:
        def around(is_last: bool) -> Any:
            if loss is None:
                return contextlib.nullcontext()
            return self.verl._gradient_sync_context(is_last_micro_batch=is_last)

        with self._calling():
            _, outputs = self._passes.run(work, loss, around)
        return outputs

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """verl's precision, and a model that calls its head."""
        dtype = self.verl._autocast_dtype
        with contextlib.ExitStack() as stack:
            if dtype != torch.float32:
                stack.enter_context(torch.autocast(self.device.type, dtype))
            if self.verl.model_config.use_fused_kernels and not self.is_critic:
                lm = language_model(self.verl.module)
                stack.enter_context(replaced(lm, "forward", partial(_forward_with_head, lm)))
            yield


def _forward_with_head(lm: Any, **inputs: Any) -> CausalLMOutput:
    """What verl's fused forward computes. That one reads the head's weight and never calls it."""
    return CausalLMOutput(logits=lm.lm_head(lm.model(**inputs)[0]))


def _check_settings(engine: Any) -> None:
    settings = engine.engine_config
    has_vision = hasattr(engine.model_config.hf_config, "vision_config")
    has_ulysses = engine.ulysses_sequence_parallel_size > 1
    reasons = {
        # verl makes such a model cut its own input, which rlpack has cut already.
        "ulysses_sequence_parallel_size on a vision-language model": has_vision and has_ulysses,
        f"strategy={settings.strategy}": settings.strategy not in STRATEGIES,
        "batch_invariant=True": getattr(settings, "batch_invariant", False),
        "enable_activation_offload=True": engine.model_config.enable_activation_offload,
        "TRL's value head": hasattr(engine.module, "v_head"),
    }
    reason = first_that_holds(reasons)
    if reason is not None:
        raise UnsupportedError(reason)
