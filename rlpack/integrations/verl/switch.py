"""Put rlpack's functions in place of verl's, and take them out again."""

import contextlib
import sys
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from rlpack.errors import VersionError
from rlpack.integrations.verl import packers
from rlpack.integrations.verl.calls import around

VERSION = "0.9.1"
PACKERS = (
    "preprocess_packed_seqs",
    "postprocess_packed_seqs",
    "preprocess_bshd",
    "postprocess_bshd",
    "preprocess_thd_engine",
    "postprocess_thd_engine",
    "preprocess_bshd_engine",
    "postprocess_bshd_engine",
)

Swaps = list[tuple[Any, Any]]
_undo: contextlib.ExitStack | None = None


def enable() -> None:
    """Turn rlpack on in this process.

    Raises:
        VersionError: verl is missing, is another version, or runs on an NPU. Nothing has changed.
    """
    global _undo
    if _undo is not None:
        return
    _check_verl()
    from rlpack.integrations.verl import choice

    swaps = _swaps()
    engine = import_module("verl.workers.engine.megatron.transformer_impl").MegatronEngine
    stock_method = engine.forward_backward_batch

    _undo = contextlib.ExitStack()
    _rebind(swaps)
    _undo.callback(_rebind, [(ours, theirs) for theirs, ours in swaps])
    engine.forward_backward_batch = around(stock_method, choice.forward_backward_batch)
    _undo.callback(setattr, engine, "forward_backward_batch", stock_method)
    choice.say("on, in place of verl's packers, micro-batch planner and Megatron forward")


def disable() -> None:
    """Give verl its own functions back."""
    global _undo
    if _undo is not None:
        _undo.close()
        _undo = None


def _check_verl() -> None:
    try:
        installed = version("verl")
    except PackageNotFoundError:
        installed = "none"
    if installed != VERSION:
        raise VersionError(
            f"rlpack replaces parts of verl {VERSION}, but the installed verl is: {installed}"
        )
    if import_module("verl.utils.device").is_npu_available:
        raise VersionError("rlpack does not implement verl's NPU path")


def _swaps() -> Swaps:
    """Each function of verl's, and what takes its place."""
    from rlpack.integrations.verl import forward, planning

    util = import_module("verl.models.mcore.util")
    forwards = import_module("verl.models.mcore.model_forward")
    balancing = import_module("verl.utils.seqlen_balancing")
    wrapped: Swaps = [
        (balancing.rearrange_micro_batches, planning.rearrange_micro_batches),
        (forwards.gptmodel_forward_model_engine, forward.model_forward),
        (forwards.model_forward_gen, forward.masked_forward_for),
    ]
    wrapped += [(function, forward.masked_forward) for function in _registry().values()]
    swaps = [(getattr(util, name), getattr(packers, name)) for name in PACKERS]
    return swaps + [(original, around(original, ours)) for original, ours in wrapped]


def _registry() -> dict[Any, Any]:
    return import_module("verl.models.mcore.registry").MODEL_FORWARD_REGISTRY


def _rebind(swaps: Swaps) -> None:
    """verl's callers import these functions by name, so each module that has one gets the other."""
    replacement_of = {id(old): new for old, new in swaps}
    namespaces = [_registry()]
    for name, module in list(sys.modules.items()):
        if module is not None and name.partition(".")[0] == "verl":
            namespaces.append(vars(module))
    for namespace in namespaces:
        for name, value in list(namespace.items()):
            if id(value) in replacement_of:
                namespace[name] = replacement_of[id(value)]
