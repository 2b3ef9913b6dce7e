"""Megatron on a CPU, which no version supports. A GPU run never loads this module.

Megatron names CUDA throughout. Its modules, and only they, are given a copy of the `torch`
namespace in which CUDA means the CPU. What it asks of tensors directly (`.cuda()`, `.type()`) is
answered by `TensorCalls`, which slows every operation and so is entered only where needed.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

# Only modules that are loaded can be redirected.
import megatron.core.distributed
import megatron.core.models.gpt.gpt_layer_specs
import megatron.core.optimizer
import megatron.core.pipeline_parallel  # noqa: F401
import torch
import torch.distributed as dist
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.tensor_parallel import random
from megatron.core.transformer.moe import router, token_dispatcher
from torch import Tensor
from torch.overrides import TorchFunctionMode

# The functions that Megatron calls with device="cuda".
FACTORIES = ("tensor", "zeros", "ones", "empty", "empty_like", "full")


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


class _Stream:
    """A CPU runs everything in order, so streams and events have nothing to wait for."""

    __init__ = wait_stream = synchronize = _nothing

    def record_event(self) -> "_Stream":
        return self


def _copy_with(module: types.ModuleType, **changes: Any) -> types.ModuleType:
    copy = types.ModuleType(module.__name__)
    vars(copy).update(vars(module), **changes)
    return copy


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def create(*args: Any, device: Any = None, **kwargs: Any) -> Tensor:
        if str(device).startswith("cuda"):
            device = "cpu"
        return factory(*args, device=device, **kwargs)

    return create


def _to_host(value: Any, as_numpy: bool = False, **_: Any) -> Any:
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


def _all_gather(parts: list[Tensor], own: Tensor, group: Any = None, **options: Any) -> Any:
    """Experts under tensor parallelism gather unequal parts, which NCCL takes and gloo does not."""
    if all(part.shape == own.shape for part in parts):
        return dist.all_gather(parts, own, group, **options)
    parts[dist.get_rank(group)].copy_(own)
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)
    return None


def _norm(gradient: Tensor) -> Tensor:
    """The CPU's own norm loses digits on a large gradient."""
    return gradient.square().sum().sqrt()


def _torch_for_megatron() -> types.ModuleType:
    stream = _Stream()
    cuda = _copy_with(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        synchronize=_nothing,
        is_current_stream_capturing=lambda: False,
        Stream=lambda *args, **kwargs: stream,
        current_stream=lambda *args: stream,
        stream=lambda _: contextlib.nullcontext(),
    )
    distributed = _copy_with(dist, all_gather=_all_gather)
    factories = {name: _on_cpu(getattr(torch, name)) for name in FACTORIES}
    return _copy_with(torch, cuda=cuda, distributed=distributed, norm=_norm, **factories)


@functools.cache
def redirect_cuda() -> None:
    """Point Megatron's modules at the CPU, once for the process."""
    cpu_torch = _torch_for_megatron()
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            vars(module)["torch"] = cpu_torch
    rotary_pos_embedding.torch = _copy_with(cpu_torch, device=lambda *_: torch.device("cpu"))
    random._get_cuda_rng_state = _nothing
    random._set_cuda_rng_state = _nothing
    token_dispatcher.maybe_move_tensor_to_cpu = _to_host
    # Compiling this small function would need a C++ compiler.
    compiled = router.TopKRouter._apply_expert_bias
    router.TopKRouter._apply_expert_bias = getattr(compiled, "__wrapped__", compiled)


class TensorCalls(TorchFunctionMode):
    """Within this, a CPU tensor passes for a CUDA one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.cuda:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result
