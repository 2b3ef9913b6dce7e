"""The objective that a run's settings ask for."""

import logging
import sys
from pathlib import Path
from types import ModuleType

from rlpack.data.fingerprint import BUILT_IN, fingerprint, users_files
from rlpack.data.user_code import load_named
from rlpack.errors import SettingError
from rlpack.ops.objective import Objective
from rlpack.rl.losses import CispoLoss, GspoLoss, PolicyLoss
from rlpack.trainer.schema import AlgorithmSettings

log = logging.getLogger("rlpack")

FIELDS = ("weights", "advantages", "old_log_probs", "reference_log_probs", "rollout_log_probs")
CRITIC_FIELDS = ("old_values", "returns")
OTHER_LOSSES: dict[str, type[PolicyLoss]] = {"gspo": GspoLoss, "cispo": CispoLoss}
FILE_MODULE_NAME = "rlpack_objective"


def load_objective(algorithm: AlgorithmSettings) -> tuple[Objective, str]:
    """The actor's objective, and a digest of its code.

    Raises:
        SettingError: `algorithm.objective` names no objective, or one whose fields a run lacks.
    """
    if algorithm.objective is None:
        built_in = OTHER_LOSSES.get(algorithm.name, PolicyLoss)(
            clip=algorithm.clip,
            clip_high=algorithm.clip_high,
            kl_coef=algorithm.kl_coef,
            entropy_coef=algorithm.entropy_coef,
            importance_sampling=bool(algorithm.importance_sampling),
            importance_cap=algorithm.importance_cap,
        )
        return built_in, BUILT_IN

    setting = f"algorithm.objective={algorithm.objective}"
    module, named = load_named(setting, algorithm.objective, FILE_MODULE_NAME)
    is_class = isinstance(named, type) and issubclass(named, Objective)
    objective = named() if is_class else named
    if not isinstance(objective, Objective):
        raise SettingError(f"{setting} is no rlpack.TokenObjective or rlpack.SampleObjective")

    available = FIELDS + CRITIC_FIELDS if algorithm.name == "ppo" else FIELDS
    for name in objective.fields:
        if name not in available:
            raise SettingError(f"{setting} needs {name}, but a run has {', '.join(available)}")
    if algorithm.kl_coef or algorithm.entropy_coef:
        log.warning(f"{setting} replaces the loss, so kl_coef and entropy_coef have no effect")
    if algorithm.importance_sampling and "rollout_log_probs" not in objective.fields:
        log.warning(
            f"{setting} does not ask for rollout_log_probs, so nothing corrects for the "
            "gap between the rollout and the actor"
        )
    return objective, fingerprint(objective.evaluate, module)


def send_code_along(objective: Objective) -> None:
    """Have Ray send a user's objective with its code, since a worker may lack the file."""
    from ray import cloudpickle

    module = sys.modules[type(objective).__module__]
    if module.__name__.startswith("rlpack."):
        return
    cloudpickle.register_pickle_by_value(module)
    own_files = users_files(objective.evaluate, module)
    for imported in list(sys.modules.values()):
        file = vars(imported).get("__file__") if isinstance(imported, ModuleType) else None
        if file and Path(file).resolve() in own_files:
            cloudpickle.register_pickle_by_value(imported)
