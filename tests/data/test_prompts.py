"""Data files, and the prompts in them."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from rlpack.data.prompts import Example, Prompts, read_examples
from rlpack.data.tables import Row

ROWS = [
    {"question": 'Zoë has 2, "then" 3;\nhow many?', "answer": "2 + 3\n#### 5"},
    {"question": "007?", "answer": "7"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def table(delimiter=",", header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [header, *(row.values() for row in ROWS), ["", ""]]
    )
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "\n".join(LINES)),
        ("a.JSONL", "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n"),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", "\n".join(LINES)),
        ("a.csv", table()),
        ("a.csv", "\ufeff\r\n" + table(";", (" Question ", "ANSWER"))),
        ("a.tsv", table("\t")),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert [(e.prompt, e.answer) for e in read_examples(tmp_path / name)] == [
        tuple(row.values()) for row in ROWS
    ]


def test_verls_parquet_schema(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1 + 1?"}]
    row = {
        "data_source": "x",
        "prompt": chat,
        "reward_model": {"style": "rule", "ground_truth": "2"},
        "extra_info": {"answer": "no"},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert [(e.prompt, e.answer) for e in read_examples(tmp_path / "a.parquet")] == [(chat, "2")]
    assert (
        read_examples(tmp_path / "a.parquet", "data_source", "extra_info.answer")[0].answer == "no"
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            f'{LINES[1]}\n\n{{"question": oops}}'.encode(),
            "a.jsonl, line 3: not valid JSON",
        ),
        ("a.jsonl", f'{LINES[1]}\n{{"answer": 1}}'.encode(), "line 2: question must be text"),
        ("a.jsonl", b'{"question": "a", "problem": "b"}', "question and problem both fit"),
        ("a.jsonl", b'{"text": "a"}', r"no column named prompt.* among \['text'\]"),
        (
            "a.jsonl",
            b'{"messages": [{"role": "assistant", "content": "5"}]}',
            "ends with the assistant's turn",
        ),
        ("a.csv", table().encode("cp1252"), "line 2: not UTF-8"),
        ("a.csv", b"question,answer\nOne, two?,3", "line 2: 3 cells"),
        ("a.csv", b"", "has no rows"),
        ("a.parquet", b"question", "not a Parquet file"),
        ("a.xlsx", b"", "must end in"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_examples(tmp_path / name)


def example(prompt="p", answer="1"):
    return Example(prompt, answer, Row({"level": 3}, "a.csv, line 2"))


def test_overlong_prompts_are_reported_and_every_epoch_deals_the_rest(smol, caplog):
    tokenizer = AutoTokenizer.from_pretrained(smol)
    prompts = Prompts(
        [example(text) for text in ("a", "b " * 99, "c", "d")], tokenizer, max_tokens=50
    )
    assert "1 of 4 prompts exceed data.max_prompt_tokens=50" in caplog.text
    dealt = prompts.deal(0, 0, 6)
    assert (
        sorted(e.prompt for e, _ in dealt[:3])
        == sorted(e.prompt for e, _ in dealt[3:])
        == ["a", "c", "d"]
    )
    assert tokenizer.decode(dealt[0][1]).endswith("<|im_start|>assistant\n")
