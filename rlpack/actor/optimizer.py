"""Megatron's DDP and distributed AdamW around an actor or a critic."""

import math

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from rlpack.actor.compat import optimizer as compat
from rlpack.actor.gradients import where_unchanged
from rlpack.actor.packed_model import PackedModel
from rlpack.actor.parallel import cuda_calls
from rlpack.errors import CallOrderError, InputError


class Optimizer:
    """AdamW for an `Actor` or a `Critic`. Run any number of backward passes, then `step`.

    Gradients are summed over passes, micro-batches and ranks, never averaged. They and the
    moments are fp32, and the moments are sharded over the data-parallel ranks. A gradient that
    the model already has is kept.

    Args:
        model: Its parameters that require a gradient are trained.
        lr: The learning rate, until `step` is given another.
        weight_decay: On matrices only.
        clip_grad: The largest gradient norm. 0 turns clipping off.
        betas: Adam's.

    Raises:
        InputError: A rate is negative or not finite.
    """

    def __init__(
        self,
        model: PackedModel,
        *,
        lr: float,
        weight_decay: float = 0.0,
        clip_grad: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        _check_rates(lr=lr, weight_decay=weight_decay)
        model.check_parameters()
        self.model = model
        self.clip_grad = clip_grad

        config = model.model.config
        buffer_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True
        )
        adam_config = OptimizerConfig(
            lr=lr,
            min_lr=0.0,
            weight_decay=weight_decay,
            adam_beta1=betas[0],
            adam_beta2=betas[1],
            clip_grad=0.0,  # `step` clips, after it has seen that the norm is finite
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=True,
        )
        for parameter in model.parameters():
            vars(parameter).pop("main_grad", None)  # an earlier optimizer's
        with cuda_calls():
            self._buffers = [
                compat.GradientBuffers(config, buffer_config, chunk) for chunk in model.chunks
            ]
            self._adam = get_megatron_optimizer(adam_config, self._buffers)
        compat.prepare(self._adam, weight_decay)
        self.owned = list(compat.owned_ranges(self._adam))
        """The parts of the parameters that this rank updates, with their state."""
        self.count_from(0)

        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._addresses = {parameter: parameter.data_ptr() for parameter in trained}
        model.gradient_sums.collect()
        model.on_new_weights = self._take_all_weights

    def step(self, lr: float | None = None) -> float:
        """Update the weights and clear the gradient. Every rank must call it.

        As in torch, a parameter without a gradient is left alone.

        Args:
            lr: The learning rate from now on.

        Returns:
            The gradient's norm before clipping. If it is not finite, no weight changes.

        Raises:
            CallOrderError: The parameters are no longer the ones that this optimizer was made
                for, the gradient holds part of a backward pass that failed, or on several ranks
                `.grad` was edited.
        """
        if lr is not None:
            _check_rates(lr=lr)
            for group in self._adam.param_groups:
                group["lr"] = lr
        self._collect()
        if all(parameter.grad is None for parameter in self._addresses):
            return 0.0

        self._reduce(whole=False)
        with torch.no_grad(), cuda_calls():
            self._adam.prepare_grads()
            for owned in self.owned:
                if owned.parameter.grad is None:
                    owned.master.grad = None
            norm = float(self._adam.get_grad_norm())
            if math.isfinite(norm):
                self._update(norm)
        self.zero_grad()
        return norm

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradient, as the model's own `zero_grad` does."""
        for owned in self.owned:
            owned.master.grad = None
        self.model.zero_grad(set_to_none)
        for buffers in self._buffers:
            buffers.zero_grad_buffer()
        self.model.gradient_sums.note_versions()

    def gradients(self) -> dict[str, Tensor]:
        """A copy of the gradient so far, summed over ranks, under Hugging Face names.

        Every rank must call it. It changes nothing, so more backward passes may follow.
        """
        self._collect()
        buffers = [vars(parameter)["main_grad"] for parameter in self._addresses]
        own_parts = [buffer.clone() for buffer in buffers]
        self._reduce(whole=True)
        whole = self.model.gradients()
        for buffer, own_part in zip(buffers, own_parts, strict=True):
            buffer.copy_(own_part)
        self.model.gradient_sums.note_versions()
        return whole

    def count_from(self, updates: int) -> None:
        """Set the number of updates so far, on which Adam's bias correction depends."""
        self.updates = updates
        compat.set_update_count(self._adam, updates)

    @torch.no_grad()
    def take_changed_weights(self) -> None:
        """Let the fp32 masters of a bf16 model follow whatever the caller did to its weights."""
        for owned in self.owned:
            if owned.parameter.dtype != torch.float32:
                owned.master.copy_(where_unchanged(owned.master, owned.weights))

    @torch.no_grad()
    def _take_all_weights(self) -> None:
        """Loaded weights also replace what a master holds below bf16's precision."""
        for owned in self.owned:
            if owned.parameter.dtype != torch.float32:
                owned.master.copy_(owned.weights)

    def _collect(self) -> None:
        for name, parameter in self.model.named_parameters():
            address = self._addresses.get(parameter)
            if address is None and parameter.requires_grad:
                raise CallOrderError(
                    f"{name} was frozen or replaced when this Optimizer was made: make a new one"
                )
            if address not in (None, parameter.data_ptr()):
                raise CallOrderError(
                    f"{name} has moved since this Optimizer was made, by a cast, an assignment "
                    "to .data or a newer Optimizer: use one that was made afterwards"
                )
        self.model.gradient_sums.refuse_partial()
        if dist.get_world_size() > 1:
            self.model.gradient_sums.refuse_edits()
        self.model.gradient_sums.collect()

    def _reduce(self, whole: bool) -> None:
        """Sum over ranks. Unless `whole`, a rank gets only the part that it updates."""
        groups = self.model.model.pg_collection
        finalize_model_grads(self._buffers, pg_collection=groups, force_all_reduce=whole)

    def _update(self, norm: float) -> None:
        gradients = [owned.master.grad for owned in self.owned if owned.master.grad is not None]
        if 0 < self.clip_grad < norm and gradients:
            torch._foreach_mul_(gradients, self.clip_grad / norm)
        self.take_changed_weights()
        self._adam.step_with_ready_grads()
        self.updates += 1
        # Megatron writes through other views, so autograd would not notice that a graph is stale.
        torch.autograd.graph.increment_version(list(self._addresses))


def _check_rates(**rates: float) -> None:
    for name, rate in rates.items():
        if not 0 <= rate < math.inf:
            raise InputError(f"{name} must be finite and not negative, got {rate}")
