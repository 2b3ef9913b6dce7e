"""Data files, as people and their programs save them."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from rlpack.data.prompts import read_examples
from rlpack.errors import DataError
from tests.data.files import write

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
        ("a.csv", "Sums for year 3\n\n" + table()),
        ("a.csv", "Sums for year 3,\n,\n" + table()),
        ("a.csv", 'Exported by: "Ann, Bo\nRows: 2, of 2\n' + table(";")),
        ("a.csv", "sep=,\r\n" + table()),
        ("a.csv", "sep=;\r\n" + table(";")),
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
        ("a.csv", b"Title\n\nquestion,answer\na,1\n,2", "line 5: question must be text"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "\\ud83d"}', r"a.jsonl, line 2: .*\\ud83d"),
        ("a.jsonl", b'{"prompt": [{"role": "user", "content": "\\ud83d"}]}', "line 1: .* half"),
        ("a.jsonl", b'{"prompt": "a", "system": "\\ud83d"}', "line 1: system holds"),
        pytest.param("a.jsonl", b"[" * 100_000, "line 1: cannot be read", id="nested"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_examples(tmp_path / name)


@pytest.mark.parametrize("totals", ["Total,12", "Grand total:,=SUM(B2:B3)", "TOTAL,"])
def test_a_row_of_totals_is_reported_and_left_out(tmp_path, caplog, totals):
    path = write(tmp_path / "a.csv", f"question,answer\na,5\nb,7\n{totals}\n")
    assert [example.prompt for example in read_examples(path)] == ["a", "b"]
    assert "a.csv, line 4 is a row of totals" in caplog.text


def test_a_prompt_that_is_the_word_total_is_kept(tmp_path):
    path = write(tmp_path / "a.csv", "question,answer\ntotal,5\nsum,Summe\n")
    assert [example.prompt for example in read_examples(path)] == ["total", "sum"]


def test_a_note_under_the_rows_is_reported(tmp_path, caplog):
    read_examples(write(tmp_path / "a.csv", "question,answer\na,5\nPage 1 of 1\n"))
    assert "a.csv, line 3 has only one cell" in caplog.text


def test_float32_answers_are_the_decimals_that_were_written(tmp_path):
    answers = pyarrow.array([0.1, 18], pyarrow.float32())
    nested = pyarrow.StructArray.from_arrays([answers], ["value"])
    columns = {"prompt": ["a", "b"], "answer": answers, "extra": nested}
    path = write(tmp_path / "a.parquet", pyarrow.table(columns))
    for column in "answer", "extra.value":
        assert [example.answer for example in read_examples(path, None, column)] == [0.1, 18]


def test_parquet_nulls_outside_chats_stay_for_the_reward_function(tmp_path):
    rows = [{"prompt": "a", "extra": {"hint": None}}, {"prompt": "b", "extra": {"hint": "x"}}]
    examples = read_examples(write(tmp_path / "a.parquet", rows))
    assert [example.row.values for example in examples] == rows
