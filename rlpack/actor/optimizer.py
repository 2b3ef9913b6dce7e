"""Megatron's DDP and distributed AdamW around an actor or a critic."""

import math

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from rlpack.actor.actor import PackedModel
from rlpack.actor.parallel import cuda_calls


class Optimizer:
    """Run any number of backward passes, then `step`, which also clears the gradient.

    Gradients are summed over passes, micro-batches and ranks, never averaged. They and the
    moments are fp32, and the moments are sharded over the data-parallel ranks.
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
        config, self.model, self.clip_grad, self._reduced = (
            model.model.config,
            model,
            clip_grad,
            False,
        )
        ddp = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True
        )
        settings = OptimizerConfig(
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
        with cuda_calls():
            model.wrapped = [DistributedDataParallel(config, ddp, chunk) for chunk in model.chunks]
            self.megatron = get_megatron_optimizer(settings, model.wrapped)
        self.parts = [
            part for part in self.megatron.chained_optimizers if not part.is_stub_optimizer
        ]
        self.count_from(0)

    def count_from(self, updates: int) -> None:
        """Set Adam's step counter.

        torch's AdamW, which Megatron uses without Transformer Engine, can be saved and loaded only
        once its state exists, and needs a counter of its own for each parameter.
        """
        self.updates = updates
        for adam, group in (
            (part.optimizer, group) for part in self.parts for group in part.param_groups
        ):
            if not isinstance(adam, torch.optim.AdamW):
                group["step"] = updates
                continue
            group["fused"] = True
            for p in group["params"]:
                state = adam.state[p] or {
                    "exp_avg": torch.zeros_like(p),
                    "exp_avg_sq": torch.zeros_like(p),
                }
                adam.state[p] = state | {"step": torch.tensor(float(updates), device=p.device)}

    def zero_grad(self) -> None:
        for chunk in self.model.wrapped:
            chunk.zero_grad_buffer()
        self.megatron.zero_grad()
        self._reduced = False

    def gradients(self) -> dict[str, Tensor]:
        """The whole gradient under Hugging Face names. Call it after the last backward pass and before `step`."""
        self._reduce(whole=True)
        return self.model.gradients()

    def _reduce(self, whole: bool) -> None:
        if not self._reduced:
            finalize_model_grads(
                self.model.wrapped,
                pg_collection=self.model.model.pg_collection,
                force_all_reduce=whole,
            )
        self._reduced = True

    @torch.no_grad()
    def step(self, lr: float | None = None) -> float:
        """Update the weights and return the gradient's norm before clipping. If that is not finite, nothing changes."""
        self._reduce(whole=False)
        for group in self.megatron.param_groups if lr is not None else ():
            group["lr"] = lr
        with cuda_calls():
            self.megatron.prepare_grads()
            norm = float(self.megatron.get_grad_norm())
            if math.isfinite(norm):
                gradients = [
                    p.grad for group in self.megatron.param_groups for p in group["params"]
                ]
                if 0 < self.clip_grad < norm and gradients:
                    torch._foreach_mul_(gradients, self.clip_grad / norm)
                self.megatron.step_with_ready_grads()
                self.updates += 1
        self.zero_grad()
        return norm
