"""Put rlpack's functions in place of verl's, and take them out again."""

import contextlib
import functools
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from rlpack.integrations.verl import packers

VERSION = "0.9.1"
PACKERS = [
    f"{way}process_{form}"
    for way in ("pre", "post")
    for form in ("packed_seqs", "bshd", "thd_engine", "bshd_engine")
]
_swaps: list[tuple[Any, Any]] = []
_undo = contextlib.ExitStack()


def _around(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return call


def _rebind(swaps: list[tuple[Any, Any]]) -> None:
    """verl's callers import these functions by name, so every module of verl's that has one gets the other."""
    by_id = {id(old): new for old, new in swaps}
    spaces = [
        vars(module)
        for name, module in list(sys.modules.items())
        if name.split(".")[0] == "verl" and module
    ]
    for space in (*spaces, sys.modules["verl.models.mcore.registry"].MODEL_FORWARD_REGISTRY):
        space.update(
            {name: by_id[id(value)] for name, value in space.items() if id(value) in by_id}
        )


def enable() -> None:
    """Turn rlpack on in this process, or raise and change nothing."""
    if _swaps:
        return
    try:
        installed = version("verl")
    except PackageNotFoundError:
        installed = "none"
    if installed != VERSION:
        raise RuntimeError(
            f"rlpack replaces parts of verl {VERSION}, but the installed verl is: {installed}"
        )
    if import_module("verl.utils.device").is_npu_available:
        raise RuntimeError("rlpack does not implement verl's NPU path")
    from rlpack.integrations.verl import engine

    util, forward, registry = (
        import_module(f"verl.models.mcore.{m}") for m in ("util", "model_forward", "registry")
    )
    megatron = import_module("verl.workers.engine.megatron.transformer_impl").MegatronEngine
    wrappers: list[tuple[Any, Any]] = [
        (
            import_module("verl.utils.seqlen_balancing").rearrange_micro_batches,
            engine.rearrange_micro_batches,
        ),
        (forward.gptmodel_forward_model_engine, engine.model_forward),
        (forward.model_forward_gen, engine.masked_forward_for),
        *(
            (function, engine.masked_forward)
            for function in registry.MODEL_FORWARD_REGISTRY.values()
        ),
    ]
    swaps = [(getattr(util, name), getattr(packers, name)) for name in PACKERS]
    _swaps.extend(swaps + [(original, _around(original, ours)) for original, ours in wrappers])
    _rebind(_swaps)
    _undo.callback(setattr, megatron, "forward_backward_batch", megatron.forward_backward_batch)
    megatron.forward_backward_batch = _around(
        megatron.forward_backward_batch, engine.forward_backward_batch
    )
    engine.say("on, in place of verl's packers, micro-batch planner and Megatron forward")


def disable() -> None:
    if _swaps:
        _rebind([(new, old) for old, new in _swaps])
        _swaps.clear()
        _undo.close()
