"""`rlpack inspect`."""

from pathlib import Path

import pytest

from rlpack import cli
from rlpack.cli.report import inspect
from rlpack.cli.rollouts import read_rollouts
from rlpack.cli.transcripts import tokenize
from rlpack.errors import DataError
from tests.data.files import assistant, make_tokenizer, user, write

PROMPT = list(range(300))
TAILS = [[n] * 50 for n in range(4)]
TEXTS = [f"{n} " * 50 for n in range(4)]
GROUPS = {
    "ids": [{"prompt_ids": PROMPT, "response_ids": tail} for tail in TAILS],
    "grouped ids": [{"prompt_ids": PROMPT, "responses": TAILS}],
    "text": [{"prompt": "a " * 300, "responses": TEXTS, "extra_info": {"solution": "x"}}],
    "padded": [
        {
            "input_ids": [0, *PROMPT, *tail],
            "attention_mask": [0] + [1] * 350,
            "response_mask": [1] * 50,
        }
        for tail in TAILS
    ],
    "prompt_length": [{"input_ids": PROMPT + tail, "prompt_length": 300} for tail in TAILS],
}
TOOL_OUTPUT = [5] * 100
EPISODE = [*PROMPT, *TAILS[0], *TOOL_OUTPUT, *TAILS[1]]
MASK = [1] * 50 + [0] * 100 + [1] * 50
TURNS = [assistant("Look"), {"role": "tool", "content": "a b c"}, assistant("Done")]


@pytest.fixture(autouse=True)
def pictures_go_to_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def row_counts(report):
    lines = [line.split() for line in report.splitlines()]
    return [words[1] for words in lines if words[:1] in (["padded"], ["packed"], ["shared"])]


QUESTION = user("a " * 30)
PAIRS = {
    "text": {"prompt": "a " * 30, "chosen": "b c d", "rejected": "e f g"},
    "text with its prompt": {"chosen": "a " * 30 + "b c d", "rejected": "a " * 30 + "e f g"},
    "replies": {
        "prompt": [QUESTION],
        "chosen": [assistant("b c d")],
        "rejected": [assistant("e f g")],
    },
    "whole chats": {
        "prompt": "a " * 30,
        "chosen": [QUESTION, assistant("b c d")],
        "rejected": [QUESTION, assistant("e f g")],
    },
}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("form", PAIRS)
def test_a_chosen_and_a_rejected_response_share_their_prompt(form, suffix):
    report = inspect(write(Path(f"a.{suffix}"), [PAIRS[form]]), recipe="none")
    assert report.startswith("2 samples: ")
    assert "responses of 3 tokens" in report
    _, packed, shared = map(int, row_counts(report))
    assert packed - shared >= 30


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("form", GROUPS)
def test_every_form_of_a_group_gives_the_same_counts_and_a_picture(capsys, form, suffix):
    path = write(Path(f"a.{suffix}"), GROUPS[form])
    cli.main(["inspect", str(path), "--recipe", "none"])
    report = capsys.readouterr().out
    assert "4 samples: prompts of 300 and responses of 50 tokens" in report
    assert row_counts(report) == ["1,400", "1,400", "500"]
    assert Path("a-packing.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": EPISODE, "response_mask": MASK},
        {"input_ids": EPISODE, "response_mask": [1] * 200, "loss_mask": [0] * 300 + MASK},
        {"input_ids": EPISODE, "labels": [7 if bit else -100 for bit in [0] * 300 + MASK]},
        {"prompt_ids": PROMPT, "response_ids": EPISODE[300:], "response_mask": MASK},
        {
            "prompt_ids": [0, *PROMPT],
            "prompt_mask": [0] + [1] * 300,
            "completion_ids": [*EPISODE[300:], 0],
            "completion_mask": [1] * 200 + [0],
            "tool_mask": [*MASK, 1],
        },
    ],
)
def test_only_the_tokens_under_the_mask_count_as_response(row):
    report = inspect(write(Path("a.jsonl"), [row]), recipe="none")
    assert "prompts of 300 and responses of 100 tokens on average, the longest sample 500" in report
    assert "Another 100 tokens" in report


@pytest.mark.parametrize(
    "row", [{"messages": [user("Go"), *TURNS]}, {"prompt": "Go", "completion": TURNS}]
)
def test_only_the_assistants_turns_of_a_chat_count_as_response(row):
    path = write(Path("a.jsonl"), [row])
    tokenizer = make_tokenizer()
    [sample] = tokenize(read_rollouts(path, None, None), tokenizer)
    assert tokenizer.decode(sample.tokens[sample.trained]) == "Look<end>Done<end>"
    assert "responses of 2 tokens" in inspect(path)


def test_more_ranks_than_samples_are_drawn():
    path = write(Path("a.jsonl"), GROUPS["ids"][:1])
    assert "1 samples" in inspect(path, dp=4)


def test_a_title_and_totals_change_nothing():
    rows = "prompt,response,reward\na b,c,1\na b,d,0\n"
    clean = inspect(write(Path("a.csv"), rows))
    assert inspect(write(Path("a.csv"), f"Step 3\n\n{rows}Total,,1\n")) == clean


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt_ids": [1.0, 2.0], "response_ids": [3]}, "must hold integer token ids"),
        ({"prompt_ids": [1], "response_ids": "yes"}, "response_ids must hold token ids"),
        ({"prompt": "a", "response": [3]}, "must both be text, or both token ids"),
        ({"prompt": "a", "response": "\ud83d"}, "half of a character"),
        ({"prompt": "a"}, "no column named response_ids"),
        ({"input_ids": "[1 2 ... 9]"}, "in place of its middle"),
        ({"input_ids": [1, 2], "response_mask": [1, 1, 1]}, "response_mask must hold"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "as long as input_ids"),
        ({"input_ids": [1, 2], "prompt_length": 3}, "prompt_length is 3"),
    ],
)
def test_a_bad_row_is_refused_with_its_place(row, message):
    with pytest.raises(DataError, match=f"a.jsonl, line 1: .*{message}"):
        inspect(write(Path("a.jsonl"), [row]))
