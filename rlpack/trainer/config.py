"""Compose a Config with Hydra, and refuse a wrong one at once."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlpack.trainer.schema import TINY, Config

CONFIGS = Path(__file__).parents[1] / "configs"


def load(overrides: Sequence[str] = (), file: Path | None = None) -> Config:
    """From weakest to strongest: the schema, the algorithm, the preset, `file`, then KEY=VALUE overrides."""
    store = ConfigStore.instance()
    store.store("schema", Config)
    try:
        settings = (yaml.safe_load(file.read_bytes()) if file else None) or {}
        if not isinstance(settings, dict):
            raise ValueError(f"{file} must hold keys and values")
        overrides = [_as_typed(override) for override in overrides]
        given = {override.split("=")[0] for override in overrides}
        groups = [
            f"{k}={settings.pop(k)}"
            for k in ("algorithm", "preset")
            if isinstance(settings.get(k), str)
        ]
        if isinstance(settings.get("algorithm"), dict) and "name" in settings["algorithm"]:
            groups.append(f"algorithm={settings['algorithm'].pop('name')}")
        overrides = [*(group for group in groups if group.split("=")[0] not in given), *overrides]
        store.store("your_file", settings)
        with initialize_config_dir(str(CONFIGS), version_base="1.3"):
            composed = compose("train", overrides)
            if composed.model.name == TINY and not any(
                override.startswith("preset=") for override in overrides
            ):
                composed = compose("train", ["preset=tiny", *overrides])
        config = cast(
            Config, OmegaConf.to_object(OmegaConf.merge(Config, OmegaConf.to_container(composed)))
        )
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
        key = getattr(cause, "full_key", None)
        message = str(cause).split("\n    full_key")[0].split("\nConfig search path")[0].strip()
        raise ValueError(f"bad setting{f' {key}' if key else ''}: {message}") from None
    _check(config)
    return config


def _as_typed(override: str) -> str:
    """Keep text as it is, where Hydra would refuse ~/données and read 2024_01 as a number."""
    key, _, value = override.partition("=")
    if key == "algorithm.name":  # an algorithm brings its own defaults
        return f"algorithm={value}"
    is_text = any(
        name == key and field.type in (str, str | None) for name, _, field in leaves(Config())
    )
    if is_text and value not in ("", "null") and value[0] not in "'\"":
        return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    return override


def leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field[Any]]]:
    """Each setting's dotted key, value and declaration."""
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from leaves(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value, field


def _check(config: Config) -> None:
    for key, value, field in leaves(config):
        if value not in (choices := field.metadata.get("choices", (value,))):
            raise ValueError(
                f"{key}={value} is not one of {', '.join(str(c) for c in choices if c is not None)}"
            )
        low, high = field.metadata.get("range", (None, None))
        if value is not None and low is not None and not low <= value <= high:
            raise ValueError(f"{key}={value} must be between {low} and {high}")
    algorithm, rollout, parallel = config.algorithm, config.rollout, config.parallel
    if algorithm.name == "grpo" and rollout.group < 2:
        raise ValueError(
            "algorithm=grpo compares responses to one prompt, so it needs rollout.group of 2 or more"
        )
    if algorithm.mini_batches > rollout.prompts:
        raise ValueError(
            f"algorithm.mini_batches={algorithm.mini_batches} exceeds rollout.prompts={rollout.prompts}"
        )
    if config.data.eval_path and config.data.holdout:
        raise ValueError("set data.eval_path or data.holdout, not both")
    if config.model.name == TINY and (config.data.path or config.data.eval_path):
        raise ValueError(
            "the tiny model knows only its built-in task: set model.name to train on your data"
        )
    if config.model.fp8 == "none":
        config.model.fp8 = None
    if algorithm.importance_sampling is None:
        algorithm.importance_sampling = rollout.quantization is not None
    parallel.dp = parallel.dp or parallel.ep // math.gcd(parallel.ep, parallel.cp)


def rank_count(config: Config) -> int:
    return (config.parallel.dp or 1) * config.parallel.tp * config.parallel.pp * config.parallel.cp
