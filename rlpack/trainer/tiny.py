"""The built-in models and tasks, which need no download.

Given `4071`, write `111`. For the agent: write `?` to be told a digit, and then write that digit.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlpack.data.prompts import Example, Prompt
from rlpack.data.tables import Row
from rlpack.rollout.environment import Environment
from rlpack.trainer.schema import TINY_AGENT, TINY_HYBRID

END = "<end>"
VOCABULARY = [*"0123456789", END]
CALL = "?"
JOINING_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
EXAMPLES = 4096
REPEATS = 3
FEWEST_DIGITS = 2
MOST_DIGITS = 8
WIDTH = 256  # a multiple of the FP8 block, also when it is split in two
HYBRID = {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "num_key_value_heads": 4,
    "head_dim": 64,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


def examples(name: str, seed: int) -> list[Example]:
    """Numbers, each with its last digit repeated as the answer. The agent's is any digit."""
    generator = np.random.default_rng(seed)
    made = []
    for row in range(1, EXAMPLES + 1):
        digits = generator.integers(FEWEST_DIGITS, MOST_DIGITS + 1)
        number = str(generator.integers(10**digits))
        answer = str(generator.integers(10)) if name == TINY_AGENT else number[-1] * REPEATS
        made.append(Example(number, answer, Row({}, f"the built-in task, row {row}")))
    return made


def reward(prompt: Prompt, response: str, answer: str) -> float:
    """The share of the answer's characters that are right."""
    right = sum(written == wanted for written, wanted in zip(response, answer, strict=False))
    return right / len(answer)


class Lookup(Environment):
    """The prompt says nothing of the answer, so a model that calls no tool gets 0.1 at best."""

    def reply(self, response: str) -> str | None:
        return self.answer if response == CALL else None

    def reward(self, response: str) -> float:
        return float(response == self.answer)


def save_model(name: str, folder: Path, seed: int) -> Path:
    """Write a random model of two layers, and its tokenizer, and return `folder`."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    vocabulary = [*VOCABULARY, CALL] if name == TINY_AGENT else VOCABULARY
    ids = {token: number for number, token in enumerate(vocabulary)}
    tokenizer: Any = Tokenizer(models.BPE(ids, merges=[]))
    tokenizer.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END)
    if name == TINY_AGENT:
        tokenizer.chat_template = JOINING_TEMPLATE
    tokenizer.save_pretrained(folder)

    config = AutoConfig.for_model(
        **HYBRID if name == TINY_HYBRID else {"model_type": "llama"},
        vocab_size=len(vocabulary),
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=ids[END],
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config)
        # With embeddings of the usual small size, early updates would drown out the tokens.
        torch.nn.init.normal_(model.get_input_embeddings().weight)
    model.save_pretrained(folder)
    return folder
