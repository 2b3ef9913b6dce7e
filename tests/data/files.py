"""Small data files and a small tokenizer, made on the spot."""

import csv
import json

import pyarrow
import pyarrow.parquet
from tokenizers import Tokenizer, decoders, models, processors
from transformers import PreTrainedTokenizerFast

from rlpack.data.prompts import Example
from rlpack.data.tables import Row

TEMPLATE = (
    "{{ bos_token }}"
    "{% if tools %}<turn>tools\n{{ tools | tojson }}<end>\n{% endif %}"
    "{% for message in messages %}"
    "<turn>{{ message.role }}\n{{ message.content }}"
    "{% if 'tool_calls' in message %}{{ message.tool_calls | tojson }}{% endif %}"
    "<end>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def make_tokenizer(template=TEMPLATE):
    """A token for each ASCII character, and a BOS before plain text."""
    vocabulary = {chr(code): code for code in range(128)} | {"<s>": 128}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(["<s>", "<end>", "<pad>", "<turn>", "<think>", "</think>"])
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 128)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="<end>",
        pad_token="<pad>",
        chat_template=template,
    )


def write(path, content):
    """Save text as it is, and rows or an Arrow table in the format that the suffix names."""
    if isinstance(content, str):
        path.write_bytes(content.encode())
    elif isinstance(content, pyarrow.Table):
        pyarrow.parquet.write_table(content, path)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, content[0])
            writer.writeheader()
            writer.writerows(content)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in content))
    return path


def example(prompt="p", answer="1"):
    return Example(prompt, answer, Row({"level": 3}, "a.csv, line 2"))


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def chat_with_tool(arguments, content=""):
    call = {"function": {"name": "look", "arguments": arguments}}
    return [
        user("Go"),
        assistant(content) | {"tool_calls": [call]},
        {"role": "tool", "content": "ok"},
    ]
