"""The three trainers. TRL still generates, cuts micro-batches and computes every loss."""

from functools import cached_property
from typing import Any

import trl

from rlpack.integrations.notices import first_that_holds, say
from rlpack.integrations.trl.packed_calls import PackedCalls
from rlpack.integrations.trl.regrouping import by_prompt

# Each is a sum over samples whose divisor does not depend on their micro-batch.
REGROUPED_LOSSES = ("grpo", "sapo", "dr_grpo", "cispo", "dapo", "vespo", "luspo")


class _Packed:
    """Comes before one of TRL's trainers among a class's bases."""

    args: Any
    accelerator: Any

    @cached_property  # DPO may call its model before its constructor has returned
    def _packed_calls(self) -> PackedCalls:
        calls = PackedCalls(self.accelerator.device)
        layout = self.accelerator.parallelism_config
        if self.args.torch_compile:
            calls.fall_back("torch_compile=True")
        if layout is not None and layout.non_data_parallel_size > 1:
            calls.fall_back("a parallelism_config that splits the model or its input")
        return calls


class _Online(_Packed):
    """A trainer that generates several completions for each prompt."""

    model_wrapped: Any
    aux_loss_enabled: bool
    _step: int
    _buffered_inputs: Any

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self._packed_calls.of(model):
            return self._stock._get_per_token_logps_and_entropies(model, *args, **kwargs)

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        before = self._buffered_inputs
        inputs = self._stock._prepare_inputs(generation_batch)
        has_generated = self._buffered_inputs is not before
        if not has_generated or not self._may_regroup(inputs):
            return inputs
        in_a_step = min(self.args.gradient_accumulation_steps, self.args.steps_per_generation)
        self._buffered_inputs = by_prompt(self._buffered_inputs, in_a_step)
        return self._buffered_inputs[self._step % self.args.steps_per_generation]

    @property
    def _stock(self) -> Any:
        """This trainer with TRL's own methods."""
        return super()

    def _may_regroup(self, inputs: dict[str, Any]) -> bool:
        # First, since all ranks of a sharded model take part, whatever their own samples hold.
        self._packed_calls.accept(self.model_wrapped)
        for name in ("images", "sampling_mask"):
            if inputs.get(name) is not None:
                self._packed_calls.fall_back(f"a batch with {name}")
        if not self._packed_calls.is_on:
            return False
        reason = first_that_holds(self._reasons_to_keep_micro_batches())
        if reason is not None and self.args.gradient_accumulation_steps > 1:
            say(
                f"prefixes are shared only within TRL's shuffled micro-batches, because of {reason}"
            )
        return reason is None

    def _reasons_to_keep_micro_batches(self) -> dict[str, bool]:
        """Under each, the update may depend on which samples are together."""
        steps = self.args.gradient_accumulation_steps, self.args.steps_per_generation
        uneven = "steps_per_generation and gradient_accumulation_steps, where neither divides"
        reasons = {
            "a router loss, which router_aux_loss_coef=0 turns off": self.aux_loss_enabled,
            f"{uneven} the other": max(steps) % min(steps) != 0,
        }
        for name in ("compute_loss", "_compute_loss"):
            module = getattr(type(self), name).__module__
            reasons[f"a {name} that is not TRL's"] = not module.startswith("trl.trainer.")
        return reasons


class GRPOTrainer(_Online, trl.GRPOTrainer):
    """`trl.GRPOTrainer`, which computes each prompt once for its completions in a micro-batch."""

    def _reasons_to_keep_micro_batches(self) -> dict[str, bool]:
        return super()._reasons_to_keep_micro_batches() | {
            f"loss_type={self.loss_type}": self.loss_type not in REGROUPED_LOSSES,
            "top_entropy_quantile": self.top_entropy_quantile < 1,
            "an entropy bonus": self._entropy_bonus_enabled,
        }


class RLOOTrainer(_Online, trl.RLOOTrainer):
    """`trl.RLOOTrainer`, which computes each prompt once for its completions in a micro-batch."""


class DPOTrainer(_Packed, trl.DPOTrainer):
    """`trl.DPOTrainer`, which computes each prompt once for its chosen and its rejected answer."""

    def _compute_loss(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self._packed_calls.of(model, self.ref_model):
            return super()._compute_loss(model, *args, **kwargs)

    def compute_ref_log_probs(self, model: Any, inputs: Any) -> Any:
        with self._packed_calls.of(model):
            return super().compute_ref_log_probs(model, inputs)
