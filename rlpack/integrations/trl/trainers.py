"""The three trainers. TRL still generates, cuts micro-batches and computes every loss."""

import math
from functools import cached_property
from typing import Any

import torch
import trl
from accelerate.utils import gather_object
from torch import Tensor

from rlpack.integrations.notices import first_that_holds, say
from rlpack.integrations.trl.packed_calls import PackedCalls, packed_rows
from rlpack.integrations.trl.regrouping import by_prompt, joined, model_input

# Under these it does not matter which samples are together. The second kind divides by the tokens
# of the whole generation.
SAMPLE_MEAN_LOSSES = ("grpo", "sapo", "dr_grpo", "luspo")
TOKEN_MEAN_LOSSES = ("cispo", "dapo", "vespo")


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
    """A trainer that generates several completions for each prompt.

    Where sharing frees enough rows, several micro-batches run as one, in the turn of the last.
    """

    model: Any
    model_wrapped: Any
    aux_loss_enabled: bool
    is_deepspeed_enabled: bool
    _step: int
    _buffered_inputs: Any
    _together = 1
    """How many micro-batches of the latest generation run as one."""
    _waiting: tuple[dict[str, Any], ...] = ()

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self._packed_calls.of(model):
            return self._stock._get_per_token_logps_and_entropies(model, *args, **kwargs)

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        before = self._buffered_inputs
        inputs = self._stock._prepare_inputs(generation_batch)
        if self._buffered_inputs is before:  # TRL has not generated
            return inputs

        together = 1
        if self._may_regroup(inputs):
            budget = max(model_input(batch)[0].numel() for batch in self._buffered_inputs)
            in_a_step = min(self.args.gradient_accumulation_steps, self.args.steps_per_generation)
            self._buffered_inputs = by_prompt(self._buffered_inputs, in_a_step)
            together = self._most_together(in_a_step, budget)
        # Every loss gathers its metrics, so all ranks must compute theirs in the same turns.
        self._together = math.gcd(*gather_object([together]))
        self._waiting = ()
        return self._buffered_inputs[self._step % self.args.steps_per_generation]

    def _compute_loss(self, model: Any, inputs: Any) -> Tensor:
        if self._together == 1 or not self.model.training:
            return self._stock._compute_loss(model, inputs)
        self._waiting += (inputs,)
        if len(self._waiting) < self._together:
            return torch.zeros((), device=self.accelerator.device, requires_grad=True)
        batch = joined(list(self._waiting))
        self._waiting = ()
        loss = self._stock._compute_loss(model, batch)
        return loss * self._together if self._averages_samples() else loss

    @property
    def _stock(self) -> Any:
        """This trainer with TRL's own methods."""
        return super()

    def _averages_samples(self) -> bool:
        """Whether the loss is divided by the number of samples that it is given."""
        return True

    def _most_together(self, in_a_step: int, budget: int) -> int:
        """The most micro-batches that together need no more rows than TRL's largest, padded."""
        accepted = self._packed_calls.accept(self.model_wrapped)
        if accepted is None or self.is_deepspeed_enabled:  # whose backward needs a forward pass
            return 1
        micro_batches = self._buffered_inputs
        for count in range(in_a_step, 1, -1):
            starts = range(0, len(micro_batches), count)
            batches = (joined(micro_batches[start : start + count]) for start in starts)
            rows = (packed_rows(accepted, *model_input(batch)) for batch in batches)
            if in_a_step % count == 0 and all(size <= budget for size in rows):
                return count
        return 1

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
            say(f"samples stay in TRL's shuffled micro-batches and share less, because of {reason}")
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
            is_stock = module == __name__ or module.startswith("trl.trainer.")
            reasons[f"a {name} that is not TRL's"] = not is_stock
        return reasons


class GRPOTrainer(_Online, trl.GRPOTrainer):
    """`trl.GRPOTrainer`, which computes each prompt once for its completions."""

    def _averages_samples(self) -> bool:
        return self.loss_type in SAMPLE_MEAN_LOSSES

    def _reasons_to_keep_micro_batches(self) -> dict[str, bool]:
        is_known = self.loss_type in SAMPLE_MEAN_LOSSES + TOKEN_MEAN_LOSSES
        return super()._reasons_to_keep_micro_batches() | {
            f"loss_type={self.loss_type}": not is_known,
            "top_entropy_quantile": self.top_entropy_quantile < 1,
            "an entropy bonus": self._entropy_bonus_enabled,
        }


class RLOOTrainer(_Online, trl.RLOOTrainer):
    """`trl.RLOOTrainer`, which computes each prompt once for its completions."""


class DPOTrainer(_Packed, trl.DPOTrainer):
    """`trl.DPOTrainer`, which computes each prompt once for its chosen and its rejected answer."""

    def _compute_loss(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self._packed_calls.of(model, self.ref_model):
            return super()._compute_loss(model, *args, **kwargs)

    def compute_ref_log_probs(self, model: Any, inputs: Any) -> Any:
        with self._packed_calls.of(model):
            return super().compute_ref_log_probs(model, inputs)
