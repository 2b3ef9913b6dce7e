"""The private parts of Megatron's DDP and distributed optimizer. All versions."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from megatron.core.distributed import DistributedDataParallel
from torch import Tensor, nn

from rlpack.actor.checkpoint.stored import MOMENTS


class GradientBuffers(DistributedDataParallel):
    """Megatron's DDP, without the hooks that move each `.grad` to a buffer and clear it.

    rlpack makes `.grad` a view of that buffer. Autograd then adds to it directly, and torch's
    functions that read or clear `.grad` do what they say.
    """

    def _make_backward_post_hook(self, param: nn.Parameter) -> Callable[..., None]:
        return lambda *_: None


class OwnedRange(NamedTuple):
    """The part of one parameter that this rank updates."""

    parameter: nn.Parameter
    span: slice
    """Within the flattened parameter."""
    master: Tensor
    """Its fp32 values. For an fp32 parameter they are a view of it."""
    state: dict[str, Tensor]
    """Adam's, for these values."""

    @property
    def weights(self) -> Tensor:
        """The same values as the model computes with them."""
        return self.parameter.detach().view(-1)[self.span]


def _parts(optimizer: Any) -> list[Any]:
    """Experts have an optimizer of their own under expert parallelism."""
    return [part for part in optimizer.chained_optimizers if not part.is_stub_optimizer]


def owned_ranges(optimizer: Any) -> Iterator[OwnedRange]:
    """Megatron offers these only by gathering all ranks' into new, whole tensors."""
    for part in _parts(optimizer):
        adam = part.optimizer
        for parameter, (group, place) in part.model_param_group_index_map.items():
            master = adam.param_groups[group]["params"][place]
            span = part._get_model_param_range_map(parameter)["param"]
            yield OwnedRange(parameter, slice(span.start, span.end), master, adam.state[master])


def prepare(optimizer: Any, weight_decay: float) -> None:
    """Finish what Megatron leaves to its learning-rate scheduler and to the first step."""
    for part in _parts(optimizer):
        for group in part.optimizer.param_groups:
            # Norms and biases have a multiplier of 0, which only the scheduler would apply.
            group["weight_decay"] = weight_decay * group["wd_mult"]
            if isinstance(part.optimizer, torch.optim.AdamW):
                group["fused"] = True
    for owned in owned_ranges(optimizer):
        for moment in MOMENTS:  # so that a checkpoint has somewhere to go
            owned.state[moment] = torch.zeros_like(owned.master)


def set_update_count(optimizer: Any, updates: int) -> None:
    """torch's AdamW counts for each parameter, and Transformer Engine's for each group."""
    for part in _parts(optimizer):
        adam = part.optimizer
        for group in adam.param_groups:
            if not isinstance(adam, torch.optim.AdamW):
                group["step"] = updates
                continue
            for master in group["params"]:
                adam.state[master]["step"] = torch.tensor(float(updates), device=master.device)
