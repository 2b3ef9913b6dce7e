"""The three trainers. TRL still generates, cuts micro-batches and computes every loss."""

from functools import cached_property
from typing import Any

import torch
import trl
from trl.trainer.utils import permute_sequence_dict

from rlpack.integrations.notices import first_that_holds, say
from rlpack.integrations.trl.packed_calls import PackedCalls
from rlpack.packing.cost import ALWAYS_SHARE
from rlpack.packing.planner import prefix_tree

ROW_KEY = "rlpack_row"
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
    _generated: dict[str, Any] | None = None
    """A training batch, between its generation and its regrouping."""

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self._packed_calls.of(model):
            return self._stock._get_per_token_logps_and_entropies(model, *args, **kwargs)

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch = self._stock._generate_and_score_completions(inputs)
        if not self.model_wrapped.training:
            return batch
        self._generated = batch
        return batch | {ROW_KEY: torch.arange(len(batch["prompt_ids"]))}

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        inputs = self._stock._prepare_inputs(generation_batch)
        generated, self._generated = self._generated, None
        if generated is None:
            return inputs
        rows = torch.stack([batch.pop(ROW_KEY) for batch in self._buffered_inputs])
        if not self._may_regroup(generated):
            return inputs
        self._buffered_inputs = [
            permute_sequence_dict(generated, members) for members in self._regroup(generated, rows)
        ]
        return self._buffered_inputs[self._step % self.args.steps_per_generation]

    @property
    def _stock(self) -> Any:
        """This trainer with TRL's own methods."""
        return super()

    def _regroup(self, generated: dict[str, Any], rows: torch.Tensor) -> torch.Tensor:
        """TRL's [micro-batches, samples], sorted by their tokens within each optimizer step."""
        ids = torch.cat([generated["prompt_ids"], generated["completion_ids"]], dim=1)
        mask = torch.cat([generated["prompt_mask"], generated["completion_mask"]], dim=1)
        order = torch.from_numpy(prefix_tree(ids, mask, cost=ALWAYS_SHARE).order)
        in_a_step = min(self.args.gradient_accumulation_steps, self.args.steps_per_generation)
        places = order.argsort()[rows].reshape(len(rows) // in_a_step, -1)
        return order[places.sort().values].reshape(rows.shape)

    def _may_regroup(self, generated: dict[str, Any]) -> bool:
        for name in ("images", "sampling_mask"):
            if generated.get(name) is not None:
                self._packed_calls.fall_back(f"a batch with {name}")
        if self._packed_calls.accept(self.model_wrapped) is None:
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
