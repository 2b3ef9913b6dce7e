"""From rollouts as text to tokens, with a model's tokenizer or without one."""

import json
import os.path
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlpack.cli.rollouts import Sample, Transcript
from rlpack.data.messages import Message
from rlpack.data.templates import Template, as_messages

# Near enough to a tokenizer's count on English text and on numbers.
WORD_OR_SIGN = re.compile(r"[A-Za-z]+|\S")


def tokenize(transcripts: Sequence[Transcript], tokenizer: Any) -> list[Sample]:
    """Return the tokens that training would see, with the chat template and the stop token."""
    template = Template(tokenizer)
    samples = []
    for transcript in transcripts:
        if isinstance(transcript.response, str):
            [prompt] = template.encode([transcript.example])
            text = transcript.response + (tokenizer.eos_token or "")
            response = tokenizer(text, add_special_tokens=False).input_ids
            samples.append(Sample.of(prompt, response))
        else:
            samples.append(_tokenize_episode(transcript, transcript.response, template))
    return samples


def _tokenize_episode(transcript: Transcript, turns: list[Message], template: Template) -> Sample:
    example = transcript.example
    prompt = as_messages(example)
    chat = prompt + turns
    text = template.render(example, chat, open_reply=False)

    def agreed_length(messages: list[Message], open_reply: bool) -> int:
        # Not its whole length: some templates render a turn differently while it is the last.
        beginning = template.render(example, messages, open_reply=open_reply)
        if text.startswith(beginning):
            return len(beginning)
        return len(os.path.commonprefix([beginning, text]))  # noqa: RUF071 (these are not paths)

    stop = template.tokenizer.eos_token
    written = np.zeros(len(text) + 1, bool)
    for index in range(len(prompt), len(chat)):
        if chat[index]["role"] != "assistant":
            continue
        start = agreed_length(chat[:index], open_reply=True)
        if stop and stop in text[start:]:
            end = text.index(stop, start) + len(stop)
        else:
            end = agreed_length(chat[: index + 1], open_reply=False)
        written[start:end] = True

    encoded = template.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    last_characters = [end - 1 for _, end in encoded.offset_mapping]
    return Sample(np.array(encoded.input_ids, np.int64), written[last_characters])


def split_into_words(transcripts: Sequence[Transcript]) -> list[Sample]:
    """Let words, digits and signs stand in for tokens."""
    vocabulary: dict[str, int] = {}
    samples = []
    for transcript in transcripts:
        tokens = []
        trained = []
        for text, is_trained in _passages(transcript):
            for piece in WORD_OR_SIGN.findall(text):
                tokens.append(vocabulary.setdefault(piece, len(vocabulary)))
                trained.append(is_trained)
        samples.append(Sample(np.array(tokens, np.int64), np.array(trained, bool)))
    return samples


def _passages(transcript: Transcript) -> list[tuple[str, bool]]:
    """Return each stretch of text, and whether the model wrote it."""
    example = transcript.example
    passages = [(example.system or "", False)]
    if example.tools:
        passages.append((json.dumps(example.tools, default=str), False))
    if isinstance(example.prompt, str):
        passages.append((example.prompt, False))
    else:
        passages += [(f"{turn['role']}: {_body(turn)}", False) for turn in example.prompt]

    if isinstance(transcript.response, str):
        return [*passages, (transcript.response, True)]
    for turn in transcript.response:
        passages.append((f"{turn['role']}:", False))
        passages.append((_body(turn), turn["role"] == "assistant"))
    return passages


def _body(message: Message) -> str:
    calls = message.get("tool_calls")
    return message["content"] + (json.dumps(calls, default=str) if calls else "")
