"""Prompts: read, tokenised, and dealt out in an order that depends on the seed and the step alone."""

import contextlib
import functools
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlpack.data.tables import Row, find_column, read_rows

PROMPT_COLUMNS = ("prompt", "question", "messages", "problem", "query")
ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "ground_truth", "target", "label")
Prompt = str | list[dict[str, Any]]
log = logging.getLogger("rlpack")


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    answer: Any
    row: Row


def column(
    rows: Sequence[Row], chosen: str | None, names: Sequence[str], setting: str, required: bool
) -> str | None:
    found = find_column(rows, [chosen] if chosen else names, setting)
    if found is None and (chosen or required):
        wanted = repr(chosen) if chosen else f"named {', '.join(names)}"
        raise ValueError(
            f"{rows[0].where}: no column {wanted} among {list(rows[0].values)}; set {setting}"
        )
    return found


def read_examples(
    path: str | Path, prompt_column: str | None = None, answer_column: str | None = None
) -> list[Example]:
    rows = read_rows(path)
    prompt = column(rows, prompt_column, PROMPT_COLUMNS, "data.prompt_column", required=True) or ""
    answer = column(rows, answer_column, ANSWER_COLUMNS, "data.answer_column", required=False)
    return [
        Example(read_prompt(row, prompt), row.get(answer) if answer else None, row) for row in rows
    ]


def read_prompt(row: Row, name: str) -> Prompt:
    prompt = row.get(name)
    if isinstance(prompt, str) and prompt.lstrip().startswith("[") and '"role"' in prompt:
        with contextlib.suppress(json.JSONDecodeError):  # chat messages in a CSV cell
            prompt = json.loads(prompt)
    if isinstance(prompt, str) and prompt.strip():
        return prompt
    if not (isinstance(prompt, list) and prompt):
        raise ValueError(f"{row.where}: {name} must be text or chat messages, got {prompt!r}")
    if not all(
        isinstance(m, dict) and "role" in m and isinstance(m.get("content"), str) for m in prompt
    ):
        raise ValueError(
            f"{row.where}: each message in {name} needs a role and text as its content"
        )
    if prompt[-1]["role"] == "assistant":
        raise ValueError(
            f"{row.where}: {name} ends with the assistant's turn, which would give the answer away"
        )
    return prompt


def tokenize(prompts: Sequence[Prompt], tokenizer: Any) -> list[list[int]]:
    """Through the chat template if the model has one, with plain text as the user's turn."""
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": p}] if isinstance(p, str) else p for p in prompts]
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    if not all(isinstance(prompt, str) for prompt in prompts):
        raise ValueError(
            "the data holds chat messages, but the model's tokenizer has no chat template"
        )
    return tokenizer(list(prompts)).input_ids


class Prompts:
    """Tokenised examples. Overlong ones are reported and left out, never cut."""

    def __init__(self, examples: Sequence[Example], tokenizer: Any, max_tokens: int) -> None:
        self.items: list[tuple[Example, np.ndarray]] = []
        overlong = []
        for start in range(0, len(examples), 4096):
            part = examples[start : start + 4096]
            for example, ids in zip(
                part, tokenize([e.prompt for e in part], tokenizer), strict=True
            ):
                if len(ids) > max_tokens:
                    overlong.append(f"{example.row.where} has {len(ids)}")
                else:
                    self.items.append((example, np.array(ids, np.int32)))
        if overlong:
            count = f"{len(overlong)} of {len(examples)} prompts"
            message = f"{count} exceed data.max_prompt_tokens={max_tokens} and are left out; {overlong[0]}"
            if not self.items:
                raise ValueError(message)
            log.warning(message)

    def deal(self, seed: int, position: int, count: int) -> list[tuple[Example, np.ndarray]]:
        """`count` prompts from a position in an endless stream, shuffled anew for each epoch."""
        places = (divmod(i, len(self.items)) for i in range(position, position + count))
        return [self.items[_shuffled(seed, epoch, len(self.items))[i]] for epoch, i in places]


@functools.lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
