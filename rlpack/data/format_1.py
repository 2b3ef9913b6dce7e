"""The digest by which a run folder of format 1 knows its data.

It was taken over the rows as they are stored, with none of the cleaning that prompts get now.
Whatever changes the result here leaves such runs unable to resume.
"""

import contextlib
import hashlib
import json
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from rlpack.data.clock import stopped_clock
from rlpack.data.examples import ANSWER_COLUMNS, PROMPT_COLUMNS, Example, split_holdout
from rlpack.data.messages import Prompt
from rlpack.data.rows import Row, find_column, require_column
from rlpack.data.tables import stored_rows
from rlpack.data.templates import as_messages
from rlpack.errors import DataError

DIGEST_CHARACTERS = 16


def data_digest(
    examples_path: str | Path,
    prompt_column: str | None,
    answer_column: str | None,
    holdout: int,
    tokenizer: Any,
    max_tokens: int,
    wants_row: bool,
    now: datetime | None = None,
) -> str | None:
    """Return the digest that a run of format 1 recorded for this file.

    Args:
        examples_path: `data.path`.
        prompt_column: `data.prompt_column`.
        answer_column: `data.answer_column`.
        holdout: `data.holdout`, or 0 if the run has `data.eval_path`.
        tokenizer: The model's transformers tokenizer.
        max_tokens: `data.max_prompt_tokens`.
        wants_row: Whether the reward function takes the whole row.
        now: The moment that a chat template's clock shows. By default, the present.

    Returns:
        The digest, or None if no run of format 1 could have read the file.
    """
    try:
        examples = _read_examples(examples_path, prompt_column, answer_column)
        training, _ = split_holdout(examples, holdout)
        return examples_digest(training, tokenizer, max_tokens, wants_row, now)
    except (ValueError, TypeError, jinja2.TemplateError):
        return None


def examples_digest(
    training: list[Example],
    tokenizer: Any,
    max_tokens: int,
    wants_row: bool,
    now: datetime | None = None,
) -> str | None:
    """Like `data_digest`, for training examples that come from no file."""
    now = now or datetime.now()
    digest = hashlib.sha256()
    any_fits = False
    for example in training:
        ids = _encode(example, tokenizer, now)
        if len(ids) > max_tokens:
            continue
        any_fits = True
        rewarded = example.row.values if wants_row else example.answer
        digest.update(np.array(ids, np.int32).tobytes())
        digest.update(b"\0" + str(rewarded).encode(errors="replace"))
    return digest.hexdigest()[:DIGEST_CHARACTERS] if any_fits else None


def _read_examples(
    path: str | Path, prompt_column: str | None, answer_column: str | None
) -> list[Example]:
    rows = stored_rows(path)
    prompt_column = require_column(rows, prompt_column, PROMPT_COLUMNS, "data.prompt_column")
    answer_column = find_column(rows, answer_column, ANSWER_COLUMNS, "data.answer_column")
    examples = []
    for row in rows:
        answer = row.get(answer_column) if answer_column else None
        examples.append(Example(_read_prompt(row, prompt_column), answer, row))
    return examples


def _read_prompt(row: Row, column: str) -> Prompt:
    prompt = row.get(column)
    if isinstance(prompt, str) and prompt.lstrip().startswith("[") and '"role"' in prompt:
        with contextlib.suppress(json.JSONDecodeError):
            prompt = json.loads(prompt)
    if isinstance(prompt, str) and prompt.strip():
        return prompt
    is_chat = isinstance(prompt, list) and prompt and all(map(_is_text_message, prompt))
    if not is_chat or prompt[-1]["role"] == "assistant":
        raise DataError(f"{row.where}: format 1 took no such prompt")
    return prompt


def _is_text_message(message: Any) -> bool:
    if not isinstance(message, dict):
        return False
    return "role" in message and isinstance(message.get("content"), str)


def _encode(example: Example, tokenizer: Any, now: datetime) -> list[int]:
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template(
            as_messages(example),
            add_generation_prompt=True,
            return_dict=False,
            **stopped_clock(tokenizer, now),
        )
    if not isinstance(example.prompt, str):
        raise DataError(f"{example.row.where}: chat messages need a chat template")
    return tokenizer(example.prompt).input_ids
