"""What makes a run the same run: its settings, and the content of what it reads."""

import dataclasses
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import xxhash

from rlpack.integrity import file_checksum
from rlpack.models import hub
from rlpack.trainer.config import leaves
from rlpack.trainer.rewarding import function_names
from rlpack.trainer.schema import TINY_MODELS, Config
from rlpack.trainer.setup import Setup

# These choose a default folder, but a run may go on under others when its folder is named.
LAYOUT_SETTINGS = ("parallel.", "packing.")
# These name an input, which counts by its content.
INPUT_SETTINGS = (
    "model.name",
    "data.",
    "reward.function",
    "algorithm.objective",
    "rollout.environment",
)
# These do not change what a run learns.
FREE_SETTINGS = (
    "trainer.",
    "ray.",
    "rollout.engine",
    "rollout.workers",
    "rollout.server",
    "reward.concurrency",
    "reward.timeout_seconds",
    "reward.retries",
    "rollout.batch_size",
    "algorithm.skip",
    "model.recompute",
    "model.backend",
    "model.head_chunks",
    "model.expert_chunks",
)

WEIGHTS = "the model's weights"
DESCRIPTION = "the model's config or tokenizer"
DATA = "the data"
REWARD = "the reward function"
OBJECTIVE = "the objective"
BUILT_IN = "built-in"


@dataclass(frozen=True)
class Input:
    """Something that a run reads."""

    source: str
    """Where it came from, spelt one way."""
    digest: str
    """Of its content."""


@dataclass(frozen=True, kw_only=True)
class Identity:
    """What run.json records of a run."""

    settings: dict[str, Any]
    layout: dict[str, Any]
    inputs: dict[str, Input]
    began: datetime
    """What a chat template's clock shows for the whole run."""

    @classmethod
    def of(cls, setup: Setup) -> "Identity":
        """That of a run which begins now."""
        config = setup.config
        layout = {key: value for key, value, _ in leaves(config) if key.startswith(LAYOUT_SETTINGS)}
        inputs = _model_inputs(setup) | {
            DATA: _data_input(setup),
            REWARD: _reward_input(setup),
            OBJECTIVE: _code_input(config.algorithm.objective, setup.objective_fingerprint),
        }
        return cls(
            settings=learning_settings(config), layout=layout, inputs=inputs, began=setup.now
        )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Identity":
        return cls(
            settings=stored["settings"],
            layout=stored["layout"],
            inputs={name: Input(**fields) for name, fields in stored["inputs"].items()},
            began=datetime.fromisoformat(stored["began"]),
        )

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"began": self.began.isoformat()}

    def digest(self) -> str:
        """Eight characters for a folder's name."""
        return _digest([self.settings, self.layout, self.to_json()["inputs"]])[:8]

    def changed_settings(self, earlier: "Identity") -> list[str]:
        """Each setting that differs, in words. One newer than the run had its default then."""
        before = learning_settings(Config()) | earlier.settings
        return [
            f"{key} was {before[key]}, not {value}"
            for key, value in self.settings.items()
            if before[key] != value
        ]

    def changed_inputs(self, earlier: "Identity") -> list[str]:
        """The names of the inputs whose content differs."""
        return [
            name for name, now in self.inputs.items() if now.digest != earlier.inputs[name].digest
        ]

    def is_same_command(self, earlier: "Identity") -> bool:
        """Whether only where an input lies, or what it holds, has changed, and never both."""
        if self.changed_settings(earlier) or self.layout != self.layout | earlier.layout:
            return False
        changed = self.changed_inputs(earlier)
        return all(self.inputs[name].source == earlier.inputs[name].source for name in changed)


def learning_settings(config: Config) -> dict[str, Any]:
    """The settings that must not change when a run resumes."""
    others = LAYOUT_SETTINGS + INPUT_SETTINGS + FREE_SETTINGS
    return {key: value for key, value, _ in leaves(config) if not key.startswith(others)}


def model_source(name: str) -> str:
    """`model.name` spelt one way: `models/x`, `models/x/` and `./models/x` are the same."""
    is_folder = name not in TINY_MODELS and Path(name).expanduser().is_dir()
    return _path_source(name) if is_folder else name


def code_source(name: str | None) -> str:
    """`file.py:name` spelt one way."""
    file, _, attribute = (name or BUILT_IN).rpartition(":")
    if file.endswith(".py"):
        return f"{_path_source(file)}:{attribute}"
    return name or BUILT_IN


def description_digest(folder: Path) -> str:
    """Of a model's config and tokenizer."""
    files = {folder / "config.json"}
    for pattern in hub.COMPANIONS:
        files.update(folder.glob(pattern))
    return _files_digest(files)


def _path_source(path: str) -> str:
    """Relative to the working directory, as outputs/ is, so that a project can be moved.

    A link is not followed: one that points elsewhere now is the same input with other content.
    """
    return os.path.join(os.curdir, os.path.relpath(Path(path).expanduser()))


def _model_inputs(setup: Setup) -> dict[str, Input]:
    source = model_source(setup.config.model.name)
    if source in TINY_MODELS:  # it follows from the seed
        return dict.fromkeys((WEIGHTS, DESCRIPTION), Input(source, BUILT_IN))
    return {
        WEIGHTS: Input(source, _files_digest(hub.weight_files(setup.folder))),
        DESCRIPTION: Input(source, description_digest(setup.folder)),
    }


def _data_input(setup: Setup) -> Input:
    data = setup.config.data
    place = _path_source(data.path) if data.path else BUILT_IN
    # Other columns or limits make other data, and are no change to the same.
    choices = (data.prompt_column, data.answer_column, data.holdout, data.max_prompt_tokens)
    digest = xxhash.xxh3_64()
    for example, _ in setup.prompts.items:
        rewarded = example.row.values if setup.rewards.wants_row else example.answer
        digest.update(ascii((example.prompt, rewarded, example.system, example.tools)).encode())
    # Other wording makes another run. Without any, the source is spelt as runs have stored it.
    wording = [data.system_prompt, data.tools and _path_source(data.tools), data.template_args]
    if any(wording):
        digest.update(_digest(data.template_args).encode())
        place += f" {wording}"
    return Input(f"{place} {choices}", digest.hexdigest())


def _reward_input(setup: Setup) -> Input:
    """Of every reward function, and of the environment."""
    names = function_names(setup.config) or [BUILT_IN]
    functions = zip(names, setup.rewards.functions, strict=False)
    parts = [_code_input(name, function.fingerprint()) for name, function in functions]
    if setup.config.rollout.environment is not None:
        parts.append(_code_input(setup.config.rollout.environment, setup.environment_fingerprint))
    if len(parts) == 1:
        return parts[0]
    sources = ", ".join(part.source for part in parts)
    return Input(sources, _digest([part.digest for part in parts]))


def _code_input(name: str | None, fingerprint: str) -> Input:
    source = code_source(name)
    attribute = source.rpartition(":")[2]
    return Input(source, _digest([attribute, fingerprint]))


def _files_digest(files: Iterable[Path]) -> str:
    return _digest([file_checksum(file) for file in sorted(files) if file.is_file()])


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
