"""TRL's trainers with shared prefixes. They take TRL's arguments: only the import changes."""

from importlib.metadata import version

from rlpack.errors import VersionError

RELEASE = "1.21"
if not version("trl").startswith(f"{RELEASE}."):  # the trainers override private methods
    raise VersionError(f"rlpack extends TRL {RELEASE}, but {version('trl')} is installed")

from rlpack.integrations.trl.trainers import DPOTrainer, GRPOTrainer, RLOOTrainer  # noqa: E402

__all__ = ["DPOTrainer", "GRPOTrainer", "RLOOTrainer"]
