"""The built-in model and task, which need no download: given `4071`, write `111`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlpack.data.prompts import Example, Prompt
from rlpack.data.tables import Row

END = "<end>"
VOCABULARY = [*"0123456789", END]
EXAMPLES = 4096
REPEATS = 3
FEWEST_DIGITS = 2
MOST_DIGITS = 8
WIDTH = 256  # a multiple of the FP8 block, also when it is split in two


def examples(seed: int) -> list[Example]:
    """Numbers, each with its last digit repeated as the answer."""
    generator = np.random.default_rng(seed)
    made = []
    for row in range(1, EXAMPLES + 1):
        digits = generator.integers(FEWEST_DIGITS, MOST_DIGITS + 1)
        number = str(generator.integers(10**digits))
        made.append(Example(number, number[-1] * REPEATS, Row({}, f"the built-in task, row {row}")))
    return made


def reward(prompt: Prompt, response: str, answer: str) -> float:
    """The share of the answer's characters that are right."""
    right = sum(written == wanted for written, wanted in zip(response, answer, strict=False))
    return right / len(answer)


def save_model(folder: Path, seed: int) -> Path:
    """Write a random Llama of two layers, and its tokenizer, and return `folder`."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    ids = {token: number for number, token in enumerate(VOCABULARY)}
    tokenizer: Any = Tokenizer(models.BPE(ids, merges=[]))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END).save_pretrained(folder)

    config = LlamaConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=ids[END],
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = LlamaForCausalLM(config)
        # With embeddings of the usual small size, early updates would drown out the tokens.
        torch.nn.init.normal_(model.get_input_embeddings().weight)
    model.save_pretrained(folder)
    return folder
