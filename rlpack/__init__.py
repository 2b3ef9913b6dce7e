"""Sequence packing for LLM reinforcement learning. Each name loads its module on first use."""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlpack import quant as quant
    from rlpack.actor.actor import Actor as Actor
    from rlpack.actor.actor import Critic as Critic
    from rlpack.actor.forward import actor_forward as actor_forward
    from rlpack.actor.optimizer import Optimizer as Optimizer
    from rlpack.actor.parallel import Parallel as Parallel
    from rlpack.ops.chunks import ChunkTable as ChunkTable
    from rlpack.ops.head import token_log_probs as token_log_probs
    from rlpack.ops.objective import SampleObjective as SampleObjective
    from rlpack.ops.objective import Terms as Terms
    from rlpack.ops.objective import TokenObjective as TokenObjective
    from rlpack.packing.cost import Cost as Cost
    from rlpack.packing.packed import Packed as Packed
    from rlpack.packing.packed import preprocess_bshd as preprocess_bshd
    from rlpack.packing.packed import preprocess_thd as preprocess_thd
    from rlpack.packing.planner import Plan as Plan
    from rlpack.packing.planner import plan as plan
    from rlpack.packing.planner import prefix_tree as prefix_tree
    from rlpack.packing.spec import Spec as Spec
    from rlpack.packing.testing import assert_round_trip as assert_round_trip
    from rlpack.rollout.environment import Environment as Environment

__version__ = "0.1.0"

_NAMES_IN_MODULE = {
    "actor.actor": ("Actor", "Critic"),
    "actor.forward": ("actor_forward",),
    "actor.optimizer": ("Optimizer",),
    "actor.parallel": ("Parallel",),
    "ops.chunks": ("ChunkTable",),
    "ops.head": ("token_log_probs",),
    "ops.objective": ("SampleObjective", "Terms", "TokenObjective"),
    "rollout.environment": ("Environment",),
    "packing.cost": ("Cost",),
    "packing.packed": ("Packed", "preprocess_bshd", "preprocess_thd"),
    "packing.planner": ("Plan", "plan", "prefix_tree"),
    "packing.spec": ("Spec",),
    "packing.testing": ("assert_round_trip",),
}
_MODULE_OF_NAME = {name: module for module, names in _NAMES_IN_MODULE.items() for name in names}
__all__ = ["quant"]
__all__ += _MODULE_OF_NAME


def __getattr__(name: str) -> Any:
    if name == "quant":
        return import_module("rlpack.quant")
    if name not in _MODULE_OF_NAME:
        raise AttributeError(f"module 'rlpack' has no attribute {name!r}")
    # On import, Megatron warns of each optional library that rlpack runs without by design.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="megatron")
        try:
            module = import_module(f"rlpack.{_MODULE_OF_NAME[name]}")
        except AttributeError as error:  # Python would report only that the name is missing
            raise ImportError(f"a library failed to load for rlpack.{name}: {error}") from error
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
