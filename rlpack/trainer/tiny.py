"""The built-in model and task, which need no download: given `4071`, write its last digit three times."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlpack.data.prompts import Example, Prompt
from rlpack.data.tables import Row

VOCABULARY = [*"0123456789", "<end>"]


def examples(seed: int, count: int = 4096) -> list[Example]:
    rng = np.random.default_rng(seed)
    numbers = [str(rng.integers(10 ** rng.integers(2, 9))) for _ in range(count)]
    return [
        Example(n, n[-1] * 3, Row({}, f"the built-in task, row {i}"))
        for i, n in enumerate(numbers, 1)
    ]


def reward(prompt: Prompt, response: str, answer: str) -> float:
    """The share of the answer's characters that are right."""
    return sum(a == b for a, b in zip(response, answer, strict=False)) / len(answer)


def save_model(folder: Path, seed: int) -> Path:
    """Every width is a multiple of 128, also when split in two."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    tokenizer: Any = Tokenizer(
        models.BPE({token: i for i, token in enumerate(VOCABULARY)}, merges=[])
    )
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    shape = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    config = LlamaConfig(
        vocab_size=len(VOCABULARY), bos_token_id=None, eos_token_id=len(VOCABULARY) - 1, **shape
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = LlamaForCausalLM(config)
        torch.nn.init.normal_(
            model.get_input_embeddings().weight
        )  # or early updates drown out the tokens
    model.save_pretrained(folder)
    return folder
