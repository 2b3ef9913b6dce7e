"""All that a run needs before a worker starts, so that a mistake is refused while that is cheap."""

import inspect
import json
import logging
import os
import shutil
from dataclasses import replace
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from rlpack.data.fingerprint import BUILT_IN, fingerprint
from rlpack.data.prompts import Example, Prompts, read_examples, split_holdout
from rlpack.data.tables import read_rows
from rlpack.data.user_code import load_named
from rlpack.errors import SettingError
from rlpack.models import hub
from rlpack.models.family import experts_of
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.schedule import schedule
from rlpack.rollout.environment import Environment
from rlpack.rollout.names import KEY_VARIABLE
from rlpack.rollout.playing import Player
from rlpack.trainer import tiny
from rlpack.trainer.config import rank_count
from rlpack.trainer.objectives import load_objective
from rlpack.trainer.options import model_options
from rlpack.trainer.rewarding import Rewards, call_limits
from rlpack.trainer.schema import TINY_MODELS, Config

log = logging.getLogger("rlpack")


class Setup:
    """A run's data, reward, objective, model description and tokenizer, all checked.

    Args:
        config: The run's settings.
        scratch: An empty folder, which takes the tiny model.

    Raises:
        RlpackError: Of the type that names what is wrong.
    """

    def __init__(self, config: Config, scratch: Path) -> None:
        self.config = config
        self.options = model_options(config)
        self.options.parallel.check_world(rank_count(config))
        self.objective, self.objective_fingerprint = load_objective(config.algorithm)

        _check_packages(config)
        self._environment, self.environment_fingerprint = _load_environment(config)
        self.rewards = Rewards(config)
        training, held_out = _examples(config)
        self.training_examples = self._with_defaults(training)
        self._held_out_examples = self._with_defaults(held_out)
        self.rewards.check(training + held_out)

        self._open_model(scratch)
        self.now = datetime.now()
        """What a chat template's clock shows."""
        self._tokenize()
        self._check_budget()

    def set_clock(self, now: datetime) -> None:
        """Make the prompts those of a run that began at this moment."""
        self.now = now
        if "strftime_now" in str(self.tokenizer.chat_template):
            self._tokenize()

    @property
    def player(self) -> Player:
        """What plays the run's episodes."""
        rollout = self.config.rollout
        longest = self.model_config.get_text_config().max_position_embeddings
        return Player(
            template=self.prompts.template,
            environment=self._environment,
            limits=call_limits(self.config),
            max_turns=rollout.max_turns,
            max_tokens=rollout.max_episode_tokens or longest,
        )

    def _with_defaults(self, examples: list[Example]) -> list[Example]:
        """Give the run's system prompt and tools to the rows that have none."""
        data = self.config.data
        tools = [dict(tool) for tool in self._environment.tools] if self._environment else []
        if data.tools:
            tools += [row.values for row in read_rows(data.tools)]
        if not (tools or data.system_prompt):
            return examples
        return [
            replace(
                example,
                system=example.system or data.system_prompt,
                tools=example.tools or tools or None,
            )
            for example in examples
        ]

    def _open_model(self, scratch: Path) -> None:
        from transformers import AutoTokenizer
        from transformers.utils.logging import disable_progress_bar

        config = self.config
        disable_progress_bar()
        if config.model.name in TINY_MODELS:
            self.folder = tiny.save_model(config.model.name, scratch, config.seed)
        else:
            self.folder = hub.model_folder(config.model.name)
        # The workers of someone else's cluster may have devices that this machine lacks.
        self.options.check(hub.read_config(self.folder), on_device=config.ray.address is None)
        self.model_config, _ = hub.open_model(self.folder)
        if config.algorithm.router_coef and experts_of(self.model_config) is None:
            raise SettingError(
                "algorithm.router_coef needs a mixture of experts, "
                f"but {self.model_config.model_type} is dense"
            )
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        if self._environment is not None and not self.tokenizer.chat_template:
            raise SettingError("rollout.environment needs a model that has a chat template")
        self.stop = _stop_tokens(self.folder, self.model_config, self.tokenizer)

    def _tokenize(self) -> None:
        data = self.config.data
        how = (self.tokenizer, data.max_prompt_tokens, self.now, data.template_args)
        self.prompts = Prompts(self.training_examples, *how)
        self.held_out = Prompts(self._held_out_examples, *how).items

    def _check_budget(self) -> None:
        budget = self.config.packing.max_tokens
        if budget is None:
            return
        longest_prompt = max(len(prompt) for _, prompt in self.prompts.items)
        longest = np.array([longest_prompt + self.config.rollout.max_new_tokens])
        packing = self.options.packing(self.model_config)
        try:
            schedule(PrefixTree.unshared(longest), packing, dp=1, training=True)
        except ValueError as error:
            raise SettingError(f"packing.max_tokens is too small: {error}") from None


def _check_packages(config: Config) -> None:
    rollout = config.rollout
    if config.trainer.wandb_project and not find_spec("wandb"):
        raise SettingError("trainer.wandb_project needs the wandb package")
    if rollout.servers and not os.environ.get(KEY_VARIABLE):
        raise SettingError(
            f"rollout.servers needs their --admin-api-key in {KEY_VARIABLE}, "
            "which SGLang asks for before it takes new weights"
        )
    starts_servers_here = rollout.engine == "sglang" and not (rollout.servers or config.ray.address)
    if not starts_servers_here:
        return
    if rollout.server_python and not shutil.which(rollout.server_python):
        raise SettingError(f"rollout.server_python={rollout.server_python} is no program")
    if not rollout.server_python and not find_spec("sglang"):
        raise SettingError("rollout.engine=sglang needs SGLang here, or rollout.server_python")


def _load_environment(config: Config) -> tuple[type[Environment] | None, str]:
    """The class, and a digest of its code."""
    name = config.rollout.environment
    if name is None:
        return None, BUILT_IN
    setting = f"rollout.environment={name}"
    module, kind = load_named(setting, name, "rlpack_environment")
    if not (isinstance(kind, type) and issubclass(kind, Environment)):
        raise SettingError(f"{setting} is no subclass of rlpack.Environment")
    if inspect.isabstract(kind):
        raise SettingError(f"{setting} needs the methods reply and reward")
    return kind, fingerprint(kind, module)


def _examples(config: Config) -> tuple[list[Example], list[Example]]:
    """Those to train on, and those to evaluate on."""
    data = config.data
    columns = (data.prompt_column, data.answer_column)
    examples = (
        read_examples(data.path, *columns)
        if data.path
        else tiny.examples(config.model.name, config.seed)
    )
    if not data.eval_path:
        return split_holdout(examples, data.holdout)

    held_out = read_examples(data.eval_path, *columns)
    trained_on = {str(example.prompt) for example in examples}
    leaked = sum(str(example.prompt) in trained_on for example in held_out)
    if leaked:
        log.warning(
            f"{leaked} of the {len(held_out)} prompts in data.eval_path are in data.path too, "
            "so eval_reward will flatter the model. data.holdout keeps prompts apart"
        )
    return examples, held_out


def _stop_tokens(folder: Path, config: Any, tokenizer: Any) -> tuple[int, ...]:
    """A model may name its end in three places, each with one id or several."""
    file = folder / "generation_config.json"
    generation = json.loads(file.read_bytes()) if file.is_file() else {}
    tokens: set[int] = set()
    of_model = config.get_text_config().eos_token_id
    for named in (tokenizer.eos_token_id, of_model, generation.get("eos_token_id")):
        if named is not None:
            tokens.update(np.ravel(named).tolist())
    return tuple(sorted(tokens))
