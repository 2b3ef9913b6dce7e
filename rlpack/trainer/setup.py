"""All that a run needs before a worker starts, so that a mistake is refused while that is cheap."""

import json
import logging
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from rlpack.data.prompts import Example, Prompts, read_examples, split_holdout
from rlpack.data.rewards import Reward
from rlpack.errors import SettingError
from rlpack.models import hub
from rlpack.models.family import experts_of
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.schedule import schedule
from rlpack.trainer import tiny
from rlpack.trainer.config import rank_count
from rlpack.trainer.objectives import load_objective
from rlpack.trainer.options import model_options
from rlpack.trainer.schema import TINY, Config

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

        default_reward = "gsm8k" if config.data.path else tiny.reward
        timeout = config.trainer.timeout_seconds
        self.reward = Reward(config.reward.function or default_reward, timeout)
        self.training_examples, self._held_out_examples = _examples(config)
        self.reward.check(self.training_examples + self._held_out_examples)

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

    def _open_model(self, scratch: Path) -> None:
        from transformers import AutoTokenizer
        from transformers.utils.logging import disable_progress_bar

        config = self.config
        disable_progress_bar()
        if config.model.name == TINY:
            self.folder = tiny.save_model(scratch, config.seed)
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
        self.stop = _stop_tokens(self.folder, self.model_config, self.tokenizer)

    def _tokenize(self) -> None:
        limit = self.config.data.max_prompt_tokens
        self.prompts = Prompts(self.training_examples, self.tokenizer, limit, self.now)
        self.held_out = Prompts(self._held_out_examples, self.tokenizer, limit, self.now).items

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


def _examples(config: Config) -> tuple[list[Example], list[Example]]:
    """Those to train on, and those to evaluate on."""
    data = config.data
    columns = (data.prompt_column, data.answer_column)
    examples = read_examples(data.path, *columns) if data.path else tiny.examples(config.seed)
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
