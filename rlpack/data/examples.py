"""Examples: a prompt and its answer, read from a row of a data file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlpack.data.messages import Prompt, check_characters, parse_list, read_text_or_messages
from rlpack.data.rows import Row, find_column, require_column
from rlpack.data.tables import read_rows
from rlpack.errors import DataError, SettingError

PROMPT_COLUMNS = ("prompt", "question", "messages", "problem", "query")
ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "ground_truth", "target", "label")
SYSTEM_COLUMNS = ("system", "system_prompt")
TOOLS_COLUMN = "tools"
# Not the run's seed, so that runs with different seeds are scored on the same prompts.
HOLDOUT_SEED = 0


@dataclass(frozen=True)
class Example:
    """One problem to train on.

    Attributes:
        prompt: Text, or chat messages.
        answer: Whatever the reward function compares with. None if the file has no answers.
        row: The row that it came from.
        system: The system prompt, where the row has a column for it.
        tools: Descriptions of the tools that the chat template offers to the model.
    """

    prompt: Prompt
    answer: Any
    row: Row
    system: str | None = None
    tools: list[dict[str, Any]] | None = None


def read_examples(
    path: str | Path, prompt_column: str | None = None, answer_column: str | None = None
) -> list[Example]:
    """Read a data file.

    Args:
        path: A JSONL, JSON, Parquet, CSV or TSV file.
        prompt_column: By default, one of `PROMPT_COLUMNS`. Dots reach into nested fields.
        answer_column: By default, one of `ANSWER_COLUMNS`, or none.

    Returns:
        An example for each row, in the file's order.

    Raises:
        DataError: The file or one of its rows is malformed, or a column is missing.
    """
    rows = read_rows(path, [prompt_column] if prompt_column else PROMPT_COLUMNS)
    prompt_column = require_column(rows, prompt_column, PROMPT_COLUMNS, "data.prompt_column")
    answer_column = find_column(rows, answer_column, ANSWER_COLUMNS, "data.answer_column")
    examples = []
    for row in rows:
        example = read_example(row, prompt_column, answer_column)
        if isinstance(example.prompt, list) and example.prompt[-1]["role"] == "assistant":
            raise DataError(
                f"{row.where}: {prompt_column} ends with the assistant's turn, "
                "which would give the answer away"
            )
        examples.append(example)
    return examples


def read_example(row: Row, prompt_column: str, answer_column: str | None = None) -> Example:
    """Read one row. Raises a `DataError` if it is malformed."""
    prompt = read_text_or_messages(row.get(prompt_column), row.where, prompt_column)
    answer = None
    if answer_column:
        answer = row.get(answer_column)
        check_characters(answer, row.where, answer_column)
    system = _system_prompt(row, taken=(prompt_column, answer_column))
    return Example(prompt, answer, row, system, _tools(row))


def _system_prompt(row: Row, taken: Sequence[str | None]) -> str | None:
    for column in SYSTEM_COLUMNS:
        text = row.get(column)
        if column not in taken and isinstance(text, str) and text.strip():
            check_characters(text, row.where, column)
            return text
    return None


def _tools(row: Row) -> list[dict[str, Any]] | None:
    """A column of that name that holds anything but descriptions is the user's own."""
    tools = parse_list(row.get(TOOLS_COLUMN))
    if not isinstance(tools, list) or not tools:
        return None
    if not all(isinstance(tool, dict) for tool in tools):
        return None
    check_characters(tools, row.where, TOOLS_COLUMN)
    return tools


def split_holdout(examples: Sequence[Example], holdout: int) -> tuple[list[Example], list[Example]]:
    """Set prompts aside for evaluation. Repeats of a held-out prompt leave training with it.

    Args:
        examples: All the examples of a file.
        holdout: The number of distinct prompts to set aside.

    Returns:
        The examples to train on, and one example for each held-out prompt.

    Raises:
        SettingError: Nothing would be left to train on.
    """
    keys = [str(example.prompt) for example in examples]
    distinct = list(dict.fromkeys(keys))
    if holdout >= len(distinct):
        raise SettingError(
            f"data.holdout={holdout} leaves none of the {len(distinct)} prompts to train on"
        )
    order = np.random.default_rng(HOLDOUT_SEED).permutation(len(distinct))
    set_aside = {distinct[index] for index in order[:holdout]}

    training = []
    held_out = {}
    for key, example in zip(keys, examples, strict=True):
        if key in set_aside:
            held_out[key] = example
        else:
            training.append(example)
    return training, list(held_out.values())
