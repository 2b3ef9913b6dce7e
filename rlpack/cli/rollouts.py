"""Reading a file of rollouts, in the forms that RL frameworks save them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rlpack.data.examples import PROMPT_COLUMNS, Example, read_example
from rlpack.data.messages import Message, check_characters, parse_list, read_text_or_messages
from rlpack.data.rows import Row, find_column, has_column, require_column
from rlpack.data.tables import read_rows
from rlpack.errors import DataError

PROMPTS = ("prompt_ids", *PROMPT_COLUMNS, "input", "prompts", "traj", "trajectory", "conversation")
RESPONSES = (
    "response_ids",
    "response",
    "responses",
    "completion",
    "completions",
    "completion_ids",
    "output",
)
PAIR = ("chosen", "rejected")
# A token is trained on if every one of these that the row has says so.
LOSS_MASKS = (
    "response_mask",
    "loss_mask",
    "completion_mask",
    "assistant_masks",
    "action_mask",
    "tool_mask",
    "env_mask",
)
IGNORED_LABEL = -100
MAX_TOKEN_ID = 2**63 - 1
PRINTED_INTEGERS = re.compile(r"\[[-\d\s,.]*\]")  # by JSON, Python or numpy


@dataclass(frozen=True)
class Sample:
    """A rollout as tokens.

    Attributes:
        tokens: `[length]` token ids, without padding.
        trained: `[length]` bools, true on the tokens that the model wrote.
    """

    tokens: np.ndarray
    trained: np.ndarray

    @classmethod
    def of(cls, prompt: Sequence[int], response: Sequence[int]) -> "Sample":
        """Join a prompt to a response that is trained on as a whole."""
        tokens = np.array([*prompt, *response], np.int64)
        return cls(tokens, np.arange(len(tokens)) >= len(prompt))


@dataclass(frozen=True)
class Transcript:
    """A rollout as text.

    Attributes:
        example: The prompt.
        response: Text, or the turns that followed. Of those, the model wrote the assistant's.
    """

    example: Example
    response: str | list[Message]


def read_rollouts(
    path: Path, prompt_column: str | None, response_column: str | None
) -> list[Sample | Transcript]:
    """Read every rollout of a file. A row may hold several responses to its prompt.

    Args:
        path: A file in any format that training reads.
        prompt_column: By default, one of `PROMPTS`, or `input_ids` for whole samples.
        response_column: By default, one of `RESPONSES`, or none if the rows hold whole chats.

    Raises:
        DataError: The file is malformed, lacks a column, or mixes text and token ids.
    """
    rows = read_rows(path, [prompt_column] if prompt_column else ["input_ids", *PROMPTS, *PAIR])
    if not response_column and all(has_column(rows, name) for name in PAIR):
        prompt_column = find_column(rows, prompt_column, PROMPTS, "--prompt-column")
        return [transcript for row in rows for transcript in _pair(row, prompt_column)]
    if not prompt_column and has_column(rows, "input_ids"):
        return [_whole_sample(row) for row in rows]

    prompt_column = require_column(rows, prompt_column, PROMPTS, "--prompt-column")
    response_columns = _response_columns(rows, prompt_column, response_column)
    rollouts: list[Sample | Transcript] = []
    for row in rows:
        if _holds_ids(row.get(prompt_column)):
            rollouts.extend(_samples(row, prompt_column, response_columns))
        else:
            rollouts.extend(_transcripts(row, prompt_column, response_columns))
        if rollouts and type(rollouts[-1]) is not type(rollouts[0]):
            raise DataError(f"{row.where}: the file mixes text and token ids")
    if not rollouts:
        raise DataError(f"{path} holds no responses")
    return rollouts


def _response_columns(rows: list[Row], prompt_column: str, chosen: str | None) -> list[str]:
    """Return no column if the prompt's column holds whole episodes."""
    found = find_column(rows, chosen, RESPONSES, "--response-column")
    if found:
        return [found]
    first = rows[0]
    # GSM8K's file of model solutions has an object for each model.
    nested = [f"{name}.solution" for name in first.values]
    solutions = [name for name in nested if first.get(name)]
    if solutions:
        return solutions
    chat = parse_list(first.get(prompt_column))
    if _holds_messages(chat) and any(turn.get("role") == "assistant" for turn in chat):
        return []
    return [require_column(rows, chosen, RESPONSES, "--response-column")]


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) for x in value)


def _holds_ids(value: Any) -> bool:
    if isinstance(value, str):
        return PRINTED_INTEGERS.fullmatch(value) is not None
    return isinstance(value, list) and not (value and isinstance(value[0], dict))


def _transcripts(row: Row, prompt_column: str, columns: list[str]) -> Iterator[Transcript]:
    example = read_example(row, prompt_column)
    if not columns:
        yield _episode(example, prompt_column)
    for column in columns:
        for response in _text_responses(row, column):
            if isinstance(response, str):
                check_characters(response, row.where, column)
                yield Transcript(example, response)
            elif _holds_messages(response):
                yield Transcript(example, read_text_or_messages(response, row.where, column))
            else:
                raise DataError(
                    f"{row.where}: prompt and response must both be text, or both token ids; "
                    f"{column} holds {response!r:.60}"
                )


def _pair(row: Row, prompt_column: str | None) -> list[Transcript]:
    """A chosen and a rejected response. Each may repeat the prompt, which may have no column."""
    chosen, rejected = (read_text_or_messages(row.get(name), row.where, name) for name in PAIR)
    if type(chosen) is not type(rejected):
        raise DataError(f"{row.where}: chosen and rejected must both be text, or both be messages")
    first_message = chosen[0] if isinstance(chosen, list) else None
    repeats_prompt = first_message is not None and first_message["role"] != "assistant"
    if prompt_column and not repeats_prompt:
        example = read_example(row, prompt_column)
        return [Transcript(example, chosen), Transcript(example, rejected)]

    common = min(_common_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
    if common == 0:
        raise DataError(f"{row.where}: no prompt, and chosen and rejected do not begin with one")
    example = replace(read_example(row, PAIR[0]), prompt=chosen[:common])
    return [Transcript(example, chosen[common:]), Transcript(example, rejected[common:])]


def _common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), len(first))


def _text_responses(row: Row, column: str) -> list[Any]:
    value = row.get(column)
    # A CSV cell spells its list as text. A single response may be a list too, so only a column
    # with a plural name is taken for several.
    spelled = parse_list(value)
    is_chat = _holds_messages(spelled) and "role" in spelled[0]
    is_several = column.endswith("s") and isinstance(spelled, list)
    if is_chat:
        return [spelled]
    if is_several and all(isinstance(item, str | list) for item in spelled):
        return spelled
    return value if isinstance(value, list) else [value]


def _episode(example: Example, column: str) -> Transcript:
    """Cut a whole chat before the assistant's first turn."""
    chat = example.prompt if isinstance(example.prompt, list) else []
    roles = [message["role"] for message in chat]
    if "assistant" not in roles[1:]:
        raise DataError(f"{example.row.where}: {column} holds no reply by the assistant")
    first_reply = roles.index("assistant", 1)
    prompt = Example(chat[:first_reply], None, example.row, example.system, example.tools)
    return Transcript(prompt, chat[first_reply:])


def _samples(row: Row, prompt_column: str, columns: list[str]) -> Iterator[Sample]:
    prompt = _ids(row.get(prompt_column), row, prompt_column)
    if row.get("prompt_mask") is not None:
        prompt = prompt[_mask(row.get("prompt_mask"), len(prompt), row, "prompt_mask")]
    masks = _loss_masks(row)
    for column in columns:
        cell = _unspell(row.get(column), row, column)
        is_group = isinstance(cell, list) and bool(cell) and isinstance(cell[0], list)
        if is_group and any(len(mask) != len(cell) for mask in masks.values()):
            raise DataError(f"{row.where}: {column} needs a mask for each of its responses")
        for index, response in enumerate(cell if is_group else [cell]):
            tokens = np.concatenate([prompt, _ids(response, row, column)])
            trained = np.arange(len(tokens)) >= len(prompt)
            real = np.ones(len(tokens), bool)
            for name, stored in masks.items():
                mask = _mask(stored[index] if is_group else stored, len(tokens), row, name)
                trained &= mask
                if name == "completion_mask":  # TRL's marks padding, not a tool's output
                    real[len(prompt) :] = mask[len(prompt) :]
            yield Sample(tokens[real], trained[real])


def _whole_sample(row: Row) -> Sample:
    tokens = _ids(row.get("input_ids"), row, "input_ids")
    length = len(tokens)
    real = np.ones(length, bool)
    attention_mask = _unspell(row.get("attention_mask"), row, "attention_mask")
    if attention_mask:
        real = _mask(attention_mask, length, row, "attention_mask")
        if len(attention_mask) != length:
            raise DataError(f"{row.where}: attention_mask must be as long as input_ids")

    masks = [_mask(mask, length, row, name) for name, mask in _loss_masks(row).items()]
    labels = _unspell(row.get("labels"), row, "labels")
    if masks:
        trained = np.logical_and.reduce(masks)
    elif isinstance(labels, list) and len(labels) == length:
        trained = np.array([label != IGNORED_LABEL for label in labels], bool)
    else:
        trained = np.arange(length) >= _prompt_length(row, length)
    return Sample(tokens[real], trained[real])


def _prompt_length(row: Row, sample_length: int) -> int:
    stored = row.get("prompt_length") or 0
    whole = re.fullmatch(r"(\d+)(\.0*)?", str(stored))
    if not whole or int(whole[1]) > sample_length:
        raise DataError(f"{row.where}: prompt_length is {stored!r}, for {sample_length} tokens")
    return int(whole[1])


def _loss_masks(row: Row) -> dict[str, Any]:
    masks = {name: _unspell(row.get(name), row, name) for name in LOSS_MASKS}
    return {name: mask for name, mask in masks.items() if mask}


def _unspell(value: Any, row: Row, column: str) -> Any:
    """Return the list that a CSV cell spells."""
    if not isinstance(value, str):
        return value
    if "..." in value and PRINTED_INTEGERS.fullmatch(value):
        raise DataError(f"{row.where}: {column} was saved with `...` in place of its middle")
    if re.fullmatch(r"\[[-\d\s]*\]", value):  # as numpy prints it
        return parse_list(f"[{','.join(value[1:-1].split())}]")
    return parse_list(value)


def _ids(value: Any, row: Row, column: str) -> np.ndarray:
    ids = _unspell(value, row, column)
    if not isinstance(ids, list):
        raise DataError(f"{row.where}: {column} must hold token ids, got {value!r:.60}")
    if not set(map(type, ids)) <= {int} or max(map(abs, ids), default=0) > MAX_TOKEN_ID:
        raise DataError(
            f"{row.where}: {column} is a list, so it must hold integer token ids or chat messages"
        )
    return np.array(ids, np.int64)


def _mask(value: Any, length: int, row: Row, column: str) -> np.ndarray:
    """Return `[length]` bools. A shorter mask covers the end, as a response's mask does."""
    mask = _unspell(value, row, column)
    if not isinstance(mask, list) or len(mask) > length or any(x not in (0, 1) for x in mask):
        raise DataError(f"{row.where}: {column} must hold a 0 or 1 for at most {length} tokens")
    return np.pad(np.array(mask, bool), (length - len(mask), 0))
