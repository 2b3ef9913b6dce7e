"""Runs of format 1 know their data by digests that must never change."""

from datetime import datetime

import pyarrow
import pytest

from rlpack.data.format_1 import data_digest
from tests.data.files import TEMPLATE, assistant, chat_with_tool, make_tokenizer, user, write

SUMS = [{"question": f"{n} + {n}?", "answer": str(2 * n)} for n in (1, 2, 3, 2, 4)]
FLOAT32 = pyarrow.table({"prompt": ["a"], "answer": pyarrow.array([0.1], pyarrow.float32())})
FILES = {
    "plain.jsonl": SUMS,
    "overlong.jsonl": [*SUMS, {"question": "a" * 500, "answer": "1"}],
    "system.jsonl": [{"prompt": "Hi", "system": "Be brief", "answer": 1}],
    "tools.jsonl": [{"prompt": chat_with_tool('{"a":1}'), "tools": [{"name": "look"}]}],
    "templated.jsonl": [{"prompt": "<s><turn>user\nHi<end>\n<turn>assistant\n"}],
    "nulls.parquet": [{"messages": chat_with_tool({name: 1})} for name in ("city", "day")],
    "float32.parquet": FLOAT32,
    "python_quotes.csv": [{"messages": str([user("2 + 2?"), assistant("4")])}],
    "json_quotes.csv": [{"messages": '[{"role": "user", "content": "Hi"}]'}],
    "totals.csv": "question,answer\na,5\nb,7\nTotal,12\n",
    "semicolons.csv": "\nQuestion;Answer\na;1,500\n",
    "title.csv": "Sums,\nquestion,answer\na,5\n",
    "null_content.jsonl": [{"messages": chat_with_tool({"day": 1}, content=None)}],
    "text_parts.jsonl": [{"messages": [user([{"type": "text", "text": "Hi"}])]}],
    "half_character.jsonl": [{"prompt": "\ud83d"}],
}
# From the release that wrote format 1: for a reward of the answer, and for one that takes the row.
DIGESTS = {
    "plain.jsonl": ("4b7f8b37b24e483c", "a74a3cef1dd4206d"),
    "overlong.jsonl": ("4b7f8b37b24e483c", "a74a3cef1dd4206d"),
    "system.jsonl": ("77591546d01abc4b", "3224fa1b7f7e22b7"),
    "tools.jsonl": ("feb41940cdce1a00", "350c1d9672bb6b53"),
    "templated.jsonl": ("b97d34d0fc5c4df5", "b4d59111174d6cf4"),
    "nulls.parquet": ("ce88966145d46652", "4bd3c8dd8153f3d0"),
    "float32.parquet": ("a926cfa7acd78cb8", "9c58553892906fad"),
    "python_quotes.csv": ("53227dbd9a4546d4", "395b8ad47ed52c39"),
    "json_quotes.csv": ("c01cfffd442e662c", "25ae7ae5b18df3c3"),
    "totals.csv": ("32d5f721e112c01d", "1a667b3e800bf2a1"),
    "semicolons.csv": ("dfe4e660f6ddd120", "7e75e72942e418e4"),
    "title.csv": (None, None),
    "null_content.jsonl": (None, None),
    "text_parts.jsonl": (None, None),
    "half_character.jsonl": (None, None),
}


def digest(path, tokenizer, holdout=0, wants_row=False, now=None):
    return data_digest(path, None, None, holdout, tokenizer, 400, wants_row, now)


@pytest.mark.parametrize("name", FILES)
def test_a_file_keeps_its_digest_though_it_is_now_read_differently(tmp_path, tokenizer, name):
    path = write(tmp_path / name, FILES[name])
    assert (digest(path, tokenizer), digest(path, tokenizer, wants_row=True)) == DIGESTS[name]


def test_the_digest_leaves_out_held_out_prompts(tmp_path, tokenizer):
    assert digest(write(tmp_path / "a.jsonl", SUMS), tokenizer, holdout=2) == "a4d299e2cb286196"


def test_the_digest_without_a_chat_template(tmp_path):
    assert digest(write(tmp_path / "a.jsonl", SUMS), make_tokenizer(None)) == "e450bfd0bdb00963"


def test_the_digest_is_that_of_the_given_day(tmp_path):
    path = write(tmp_path / "a.jsonl", SUMS)
    with_clock = make_tokenizer("{{ strftime_now('%Y') }}" + TEMPLATE)
    expected = digest(path, make_tokenizer("2020" + TEMPLATE))
    assert digest(path, with_clock, now=datetime(2020, 2, 3)) == expected
