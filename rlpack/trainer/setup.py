"""All that a run needs before a worker starts, so that each mistake is refused while that is cheap."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlpack.actor import families, hub
from rlpack.actor.options import Build
from rlpack.actor.parallel import Parallel
from rlpack.data.prompts import Example, Prompts, read_examples
from rlpack.data.rewards import Reward
from rlpack.ops.chunks import ChunkTable
from rlpack.packing.planner import plan
from rlpack.trainer import tiny
from rlpack.trainer.config import rank_count
from rlpack.trainer.schema import TINY, Chunks, Config


def model_options(config: Config) -> dict[str, Any]:
    """The keyword arguments of `Actor.from_pretrained`."""

    def table(name: str, chunks: Chunks) -> ChunkTable | None:
        try:
            return (
                ChunkTable(chunks.boundaries, chunks.chunks)
                if chunks.boundaries or chunks.chunks
                else None
            )
        except ValueError as error:
            raise ValueError(f"model.{name}: {error}") from None

    model, auto = config.model, "bfloat16" if torch.cuda.is_available() else "float32"
    return vars(config.packing) | {
        "dtype": getattr(torch, auto if model.dtype == "auto" else model.dtype),
        "parallel": Parallel(
            **{axis: size for axis, size in vars(config.parallel).items() if axis != "dp"}
        ),
        "fp8": model.fp8,
        "backend": model.backend,
        "recompute": model.recompute,
        "head_chunks": table("head_chunks", model.head_chunks),
        "expert_chunks": table("expert_chunks", model.expert_chunks),
    }


class Setup:
    def __init__(self, config: Config, scratch: Path) -> None:
        """`scratch` takes the tiny model."""
        self.config, build = config, Build(**model_options(config))
        build.parallel.check_world(rank_count(config))
        function = config.reward.function or ("gsm8k" if config.data.path else tiny.reward)
        self.reward = Reward(function, config.trainer.timeout_seconds)
        training, held_out = self._examples()
        self.reward.check(training + held_out)

        from transformers import AutoTokenizer
        from transformers.utils import logging

        logging.disable_progress_bar()
        built_in = config.model.name == TINY
        self.folder = (
            tiny.save_model(scratch, config.seed)
            if built_in
            else families.model_folder(config.model.name)
        )
        hf = families.read_config(self.folder)
        build.check(hf, on_device=config.ray.address is None)
        hub.Checkpoint(self.folder, hf)
        if config.algorithm.router_coef and not families.expert_count(hf):
            raise ValueError(
                f"algorithm.router_coef needs a mixture of experts, but {hf.model_type} is dense"
            )
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        self.stop = _stop_tokens(self.folder, hf, self.tokenizer)

        limit = config.data.max_prompt_tokens
        self.prompts = Prompts(training, self.tokenizer, limit)
        self.held_out = Prompts(held_out, self.tokenizer, limit).items
        if config.packing.max_tokens:
            longest = max(len(ids) for _, ids in self.prompts.items) + config.rollout.max_new_tokens
            try:
                plan([longest], build.packing(hf).spec, config.packing.max_tokens)
            except ValueError as error:
                raise ValueError(
                    f"packing.max_tokens cannot hold the longest prompt and response: {error}"
                ) from None

    def _examples(self) -> tuple[list[Example], list[Example]]:
        data = self.config.data
        columns = data.prompt_column, data.answer_column
        examples = (
            read_examples(data.path, *columns) if data.path else tiny.examples(self.config.seed)
        )
        if data.eval_path:
            return examples, read_examples(data.eval_path, *columns)
        # Repeats of a held-out prompt leave the training set with it.
        keys = [str(example.prompt) for example in examples]
        distinct = list(dict.fromkeys(keys))
        if data.holdout >= len(distinct):
            raise ValueError(
                f"data.holdout={data.holdout} leaves none of the {len(distinct)} prompts to train on"
            )
        aside = {
            distinct[i] for i in np.random.default_rng(0).permutation(len(distinct))[: data.holdout]
        }
        pairs = list(zip(keys, examples, strict=True))
        return [e for key, e in pairs if key not in aside], list(
            {k: e for k, e in pairs if k in aside}.values()
        )

    def data_digest(self) -> str:
        """Tells runs on different data apart, wherever the file lies."""
        digest = hashlib.sha256()
        for example, ids in self.prompts.items:
            rewarded = example.row.values if self.reward.wants_row else example.answer
            digest.update(ids.tobytes() + b"\0" + str(rewarded).encode(errors="replace"))
        return digest.hexdigest()[:16]


def _stop_tokens(folder: Path, hf: Any, tokenizer: Any) -> tuple[int, ...]:
    file = folder / "generation_config.json"
    generation = json.loads(file.read_bytes()) if file.is_file() else {}
    named = [tokenizer.eos_token_id, hf.eos_token_id, generation.get("eos_token_id")]
    return tuple(
        {int(token) for tokens in named if tokens is not None for token in np.ravel(tokens)}
    )
