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

from rlpack.errors import SettingError
from rlpack.trainer.schema import TINY_AGENT, TINY_MODELS, Config, RolloutSettings

CONFIGS = Path(__file__).parents[1] / "configs"
GROUPS = ("algorithm", "preset")


def load(overrides: Sequence[str] = (), file: Path | None = None) -> Config:
    """Compose a run's settings.

    From weakest to strongest: the schema, the algorithm, the preset, `file`, then `overrides`.

    Args:
        overrides: KEY=VALUE in Hydra's syntax, where text needs no inner quotes.
        file: YAML.

    Raises:
        SettingError: A key is unknown, a value is out of range, or two settings conflict.
    """
    try:
        config = _compose([_as_typed(override) for override in overrides], _read(file))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise SettingError(_explain(error)) from None
    _check_values(config)
    _check_combinations(config)
    _fill_in(config)
    return config


def leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field[Any]]]:
    """Each setting's dotted key, value and declaration."""
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from leaves(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value, field


def rank_count(config: Config) -> int:
    """The workers that hold the actor."""
    parallel = config.parallel
    return (parallel.dp or 1) * parallel.tp * parallel.pp * parallel.cp


def _read(file: Path | None) -> dict[str, Any]:
    settings = yaml.safe_load(file.read_bytes()) if file else None
    if settings is not None and not isinstance(settings, dict):
        raise SettingError(f"{file} must hold keys and values")
    return settings or {}


def _compose(overrides: list[str], from_file: dict[str, Any]) -> Config:
    # Hydra takes the choice of a group only as an override.
    choices = {}
    for group in GROUPS:
        if isinstance(from_file.get(group), str):
            choices[group] = from_file.pop(group)
    if "name" in (from_file.get("algorithm") or {}):
        choices["algorithm"] = from_file["algorithm"].pop("name")
    given = {override.partition("=")[0] for override in overrides}
    chosen = [f"{group}={choice}" for group, choice in choices.items() if group not in given]

    store = ConfigStore.instance()
    store.store("schema", Config)
    store.store("your_file", from_file)
    with initialize_config_dir(str(CONFIGS), version_base="1.3"):
        composed = compose("train", [*chosen, *overrides])
        if composed.model.name in TINY_MODELS and "preset" not in given | choices.keys():
            preset = TINY_AGENT if composed.model.name == TINY_AGENT else "tiny"
            composed = compose("train", [f"preset={preset}", *chosen, *overrides])
    # Merging into the schema again refuses a key that was added with a plus sign.
    checked = OmegaConf.merge(Config, OmegaConf.to_container(composed))
    return cast(Config, OmegaConf.to_object(checked))


def _as_typed(override: str) -> str:
    """Keep text as it is, where Hydra would refuse ~/données and read 2024_01 as a number."""
    key, _, value = override.partition("=")
    if key == "algorithm.name":  # an algorithm brings its own defaults
        return f"algorithm={value}"
    if key.startswith("data.template_args"):  # whose keys no schema lists
        return f"++{override}"
    text_keys = {name for name, _, field in leaves(Config()) if field.type in (str, str | None)}
    is_bare_text = value not in ("", "null") and value[0] not in "'\""
    if key in text_keys and is_bare_text:
        return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    return override


def _explain(error: BaseException) -> str:
    """Hydra's message, without its lines on Hydra's own state."""
    if isinstance(error.__cause__, OmegaConfBaseException):
        error = error.__cause__
    message = str(error).partition("\n    full_key")[0].partition("\nConfig search path")[0]
    key = getattr(error, "full_key", None)
    subject = f"bad setting {key}" if key else "bad setting"
    return f"{subject}: {message.strip()}"


def _check_values(config: Config) -> None:
    for key, value, field in leaves(config):
        choices = field.metadata.get("choices")
        if choices is not None and value not in choices:
            named = ", ".join(choice for choice in choices if choice is not None)
            raise SettingError(f"{key}={value} is not one of {named}")
        if value is not None and "range" in field.metadata:
            low, high = field.metadata["range"]
            if not low <= value <= high:
                raise SettingError(f"{key}={value} must be between {low} and {high}")


def _check_combinations(config: Config) -> None:
    algorithm = config.algorithm
    rollout = config.rollout
    if algorithm.name != "ppo" and rollout.group < 2:
        raise SettingError(
            f"algorithm={algorithm.name} compares responses to one prompt, "
            "so it needs rollout.group of 2 or more"
        )
    if algorithm.mini_batches > rollout.prompts:
        raise SettingError(
            f"algorithm.mini_batches={algorithm.mini_batches} "
            f"exceeds rollout.prompts={rollout.prompts}"
        )
    if config.data.eval_path and config.data.holdout:
        raise SettingError("set data.eval_path or data.holdout, not both")
    if config.model.name in TINY_MODELS and (config.data.path or config.data.eval_path):
        raise SettingError(
            "the tiny model knows only its built-in task: set model.name to train on your data"
        )
    if algorithm.resample_rounds and rollout.group < 2:
        raise SettingError("algorithm.resample_rounds needs rollout.group of 2 or more")
    if config.reward.function and config.reward.functions:
        raise SettingError("set reward.function or reward.functions, not both")
    if not all(map(math.isfinite, config.reward.weights)):
        raise SettingError(f"reward.weights={config.reward.weights} must be finite")
    if "" in rollout.stop:
        raise SettingError("rollout.stop holds an empty string, which would end every response")
    _check_servers(rollout)


def _check_servers(rollout: RolloutSettings) -> None:
    if rollout.engine != "sglang":
        if rollout.servers or rollout.server_python or rollout.server_args:
            raise SettingError("the rollout.server settings need rollout.engine=sglang")
        return
    if rollout.top_p < 1 and rollout.top_k is None:
        raise SettingError(
            "SGLang reports log-probs under top-p only beside a top-k: set rollout.top_k too"
        )
    if rollout.servers and rollout.workers:
        raise SettingError("set rollout.servers or rollout.workers, not both")
    for address in rollout.servers:
        if not address.startswith(("http://", "https://")):
            raise SettingError(f"rollout.servers holds {address}, which is no http or https URL")


def _fill_in(config: Config) -> None:
    """Give the settings that follow from others their values."""
    if config.model.fp8 == "none":
        config.model.fp8 = None
    if config.algorithm.importance_sampling is None:
        # An FP8 actor rounds its activations too, which no rollout does.
        precisions_differ = bool(config.rollout.quantization or config.model.fp8)
        is_truncated = config.rollout.top_k is not None or config.rollout.top_p < 1
        config.algorithm.importance_sampling = precisions_differ or is_truncated
    parallel = config.parallel
    if parallel.dp is None:  # experts are spread over the context-parallel ranks first
        parallel.dp = parallel.ep // math.gcd(parallel.ep, parallel.cp)
