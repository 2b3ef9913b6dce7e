"""Megatron on a CPU. A GPU run never loads this module.

Megatron names CUDA throughout. Its modules, and only they, are given a copy of the `torch`
namespace in which CUDA means the CPU. What it asks of tensors directly (`.cuda()`, `.type()`) is
answered by `tensor_calls`, which slows every operation and so is entered only where needed.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import megatron.core.dist_checkpointing.strategies.torch
import megatron.core.distributed
import megatron.core.models.gpt.gpt_layer_specs
import megatron.core.optimizer
import megatron.core.pipeline_parallel  # noqa: F401
import torch
import torch.distributed as dist
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.tensor_parallel import random
from megatron.core.transformer.moe import router, token_dispatcher
from torch.overrides import TorchFunctionMode


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


class _Stream:
    """A CPU runs everything in order, so streams and events have nothing to wait for."""

    __init__ = wait_stream = synchronize = _nothing

    def record_event(self) -> "_Stream":
        return self


def _copy(module: types.ModuleType, **changes: Any) -> types.ModuleType:
    copy = types.ModuleType(module.__name__)
    vars(copy).update(vars(module), **changes)
    return copy


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
        return factory(*args, device="cpu" if str(device).startswith("cuda") else device, **kwargs)

    return create


def _to_host(x: Any, as_numpy: bool = False, **_: Any) -> Any:
    return x.numpy() if as_numpy and torch.is_tensor(x) else x


def _all_gather(
    parts: list[torch.Tensor], own: torch.Tensor, group: Any = None, **options: Any
) -> Any:
    """Experts under tensor parallelism gather unequal parts, which NCCL takes and gloo does not."""
    if all(part.shape == own.shape for part in parts):
        return dist.all_gather(parts, own, group, **options)
    parts[dist.get_rank(group)].copy_(own)
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)
    return None


_STREAM = _Stream()
_TORCH = _copy(
    torch,
    cuda=_copy(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        synchronize=_nothing,
        is_current_stream_capturing=lambda: False,
        Stream=lambda *args, **kwargs: _STREAM,
        current_stream=lambda *args: _STREAM,
        stream=lambda stream: contextlib.nullcontext(),
    ),
    distributed=_copy(dist, all_gather=_all_gather),
    norm=lambda x: x.square().sum().sqrt(),  # the CPU's own norm loses digits on a large gradient
    **{
        name: _on_cpu(getattr(torch, name))
        for name in ("tensor", "zeros", "ones", "empty", "empty_like", "full")
    },
)


@functools.cache
def redirect_cuda() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            vars(module)["torch"] = _TORCH
    rotary_pos_embedding.torch = _copy(_TORCH, device=lambda *args: torch.device("cpu"))
    random._get_cuda_rng_state = random._set_cuda_rng_state = _nothing
    token_dispatcher.maybe_move_tensor_to_cpu = _to_host
    # Compiling this small function would need a C++ compiler.
    bias = router.TopKRouter._apply_expert_bias
    router.TopKRouter._apply_expert_bias = getattr(bias, "__wrapped__", bias)


class tensor_calls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result
