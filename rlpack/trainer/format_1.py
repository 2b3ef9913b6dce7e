"""Recognise a run folder of format 1, and give it the identity that a run has now.

That format knew its model and its reward function by name alone, and its data by a digest of the
tokenised prompts. What it did not record is taken to be unchanged.
"""

import hashlib
from datetime import datetime
from pathlib import Path
from typing import Any

from rlpack.data import format_1 as data_format_1
from rlpack.trainer import identity
from rlpack.trainer.identity import Identity, Input
from rlpack.trainer.schema import TINY, Config
from rlpack.trainer.setup import Setup

UNKNOWN = "unknown"
INPUT_KEYS = ("model.name", "reward.function", "data")
# The fields that went into a default folder's name, in their order.
PARALLEL_FIELDS = ("dp", "tp", "pp", "vpp", "cp", "ep", "sequence_parallel")
PACKING_FIELDS = ("layout", "recipe", "max_tokens", "share_prefix", "buckets")


def is_default_folder(folder: Path, stored: dict[str, Any], config: Config) -> bool:
    """Whether the run got this folder by default, under the layout that `config` has."""
    parallel = ", ".join(f"{name}={getattr(config.parallel, name)!r}" for name in PARALLEL_FIELDS)
    packing = ", ".join(f"{name}={getattr(config.packing, name)!r}" for name in PACKING_FIELDS)
    settings = f"({stored!r}, Parallel({parallel}), Packing({packing}))"
    return folder.name.endswith(hashlib.sha256(settings.encode()).hexdigest()[:8])


def upgrade(folder: Path, stored: dict[str, Any], setup: Setup, current: Identity) -> Identity:
    """The stored run's identity.

    Args:
        folder: The run's.
        stored: What its run.json holds under `identity`.
        setup: Of the command that wants to resume it.
        current: That command's identity, which supplies what format 1 did not record.
    """
    config = setup.config
    settings = {key: value for key, value in stored.items() if key not in INPUT_KEYS}
    # The correction was off by default for an actor in FP8, and is on now.
    if stored["model.fp8"] and not stored["rollout.quantization"]:
        settings["algorithm.importance_sampling"] |= bool(config.algorithm.importance_sampling)

    inputs = dict(current.inputs)
    model = identity.model_source(stored["model.name"])
    if model != current.inputs[identity.WEIGHTS].source:
        inputs[identity.WEIGHTS] = Input(model, UNKNOWN)
    if model != TINY:
        inputs[identity.DESCRIPTION] = Input(model, identity.description_digest(folder / "model"))
    default_reward = "gsm8k" if config.data.path else None
    reward = identity.code_source(stored["reward.function"] or default_reward)
    if reward != current.inputs[identity.REWARD].source:
        inputs[identity.REWARD] = Input(reward, UNKNOWN)
    if config.algorithm.objective:
        inputs[identity.OBJECTIVE] = Input(identity.BUILT_IN, UNKNOWN)

    began = _began(folder)
    if _data_digest(setup, began) != stored["data"]:
        inputs[identity.DATA] = Input(UNKNOWN, UNKNOWN)
    return Identity(settings=settings, layout=current.layout, inputs=inputs, began=began)


def _began(folder: Path) -> datetime:
    """TensorBoard names its files after the time, which survives a copy of the folder."""
    logs = folder.glob("tensorboard/events.out.tfevents.*")
    times = [float(log.name.split(".")[3]) for log in logs]
    return datetime.fromtimestamp(min([*times, (folder / "run.json").stat().st_mtime]))


def _data_digest(setup: Setup, now: datetime) -> str | None:
    data = setup.config.data
    reading: dict[str, Any] = {
        "tokenizer": setup.tokenizer,
        "max_tokens": data.max_prompt_tokens,
        "wants_row": setup.rewards.wants_row,
        "now": now,
    }
    if data.path is None:
        return data_format_1.examples_digest(setup.training_examples, **reading)
    return data_format_1.data_digest(
        data.path, data.prompt_column, data.answer_column, data.holdout, **reading
    )
