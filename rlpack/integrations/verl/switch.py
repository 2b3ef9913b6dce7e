"""Put rlpack's functions in place of verl's, and take them out again.

verl's engine registry does not reach: the trainer, and a critic's engine, exist before verl loads
the library that names this module. So methods are replaced on their classes.
"""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from rlpack.errors import VersionError
from rlpack.integrations.notices import say
from rlpack.integrations.verl import packers
from rlpack.integrations.verl.calls import around

VERSIONS = ("0.9.1", "0.10.0")
PACKERS_VERSION = "0.9.1"  # later packers take other arguments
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
_undo = contextlib.ExitStack()


def enable(*, skip_samples: bool = True) -> None:
    """Turn rlpack on in this process.

    Args:
        skip_samples: Whether an update leaves out the samples that cannot change it.

    Raises:
        VersionError: verl is missing, is another version, or runs on an NPU. Nothing has changed.
    """
    installed = _check_verl()
    disable()
    from rlpack.integrations.verl.batches import forward_backward_batch
    from rlpack.integrations.verl.fsdp import FsdpEngine

    engines = import_module("verl.workers.engine")
    ours = partial(forward_backward_batch, FsdpEngine, skip_samples)
    _wrap(engines.FSDPEngine, "forward_backward_batch", ours)

    if engines.MegatronEngine is not None:
        from rlpack.integrations.verl import forward
        from rlpack.integrations.verl.megatron import MegatronEngine

        # The inner one, which only a batch that falls back reaches.
        _wrap(engines.MegatronEngine, "forward_backward_batch", forward.forward_backward_batch)
        ours = partial(forward_backward_batch, MegatronEngine, skip_samples)
        _wrap(engines.MegatronEngine, "forward_backward_batch", ours)
        _swap_megatron_functions(with_packers=installed == PACKERS_VERSION)

    try:
        trainer = import_module("verl.trainer.ppo.v1.trainer_base").PPOTrainer
    except ImportError as error:  # it needs packages that verl does not require
        say(f"batches keep verl's order, since its default trainer cannot be loaded: {error}")
    else:
        from rlpack.integrations.verl import balancing

        _wrap(trainer, "_balance_batch", balancing.balance_batch)
        _wrap(trainer, "_update_actor", partial(balancing.update_actor, skip_samples))
    say(f"on, in verl {installed}")


def disable() -> None:
    """Give verl its own functions back."""
    _undo.close()


def _check_verl() -> str:
    try:
        installed = version("verl")
    except PackageNotFoundError:
        installed = "none"
    if installed not in VERSIONS:
        raise VersionError(
            f"rlpack replaces parts of verl {' or '.join(VERSIONS)}, "
            f"but the installed verl is: {installed}"
        )
    if import_module("verl.utils.device").is_npu_available:
        raise VersionError("rlpack does not implement verl's NPU path")
    return installed


def _wrap(owner: type, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, around(original, replacement))
    _undo.callback(setattr, owner, name, original)


def _swap_megatron_functions(with_packers: bool) -> None:
    """These serve the batches that fall back to verl's micro-batches."""
    from rlpack.integrations.verl import forward

    forwards = import_module("verl.models.mcore.model_forward")
    wrapped: Swaps = [(forwards.gptmodel_forward_model_engine, forward.model_forward)]
    swaps: Swaps = []
    registry = {}
    if with_packers:
        util = import_module("verl.models.mcore.util")
        swaps += [(getattr(util, name), getattr(packers, name)) for name in PACKERS]
        registry = import_module("verl.models.mcore.registry").MODEL_FORWARD_REGISTRY
        wrapped += [(function, forward.masked_forward) for function in registry.values()]
        wrapped.append((forwards.model_forward_gen, forward.masked_forward_for))
    swaps += [(original, around(original, ours)) for original, ours in wrapped]
    _rebind(swaps, registry)
    _undo.callback(_rebind, [(ours, theirs) for theirs, ours in swaps], registry)


def _rebind(swaps: Swaps, registry: dict[Any, Any]) -> None:
    """verl's callers import these functions by name, so each module that has one gets the other."""
    replacement_of = {id(old): new for old, new in swaps}
    namespaces = [registry]
    for name, module in list(sys.modules.items()):
        if module is not None and name.partition(".")[0] == "verl":
            namespaces.append(vars(module))
    for namespace in namespaces:
        for name, value in list(namespace.items()):
            if id(value) in replacement_of:
                namespace[name] = replacement_of[id(value)]
