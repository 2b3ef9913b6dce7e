"""`rlpack inspect`."""

import json
from pathlib import Path

import pytest

from rlpack import cli

PROMPT, TAILS = list(range(300)), [[n] * 50 for n in range(4)]


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt_ids": PROMPT, "response_ids": tail} for tail in TAILS],
        [
            {
                "prompt": "a " * 300,
                "responses": [f"{n} " * 50 for n in range(4)],
                "extra_info": {"solution": "x"},
            }
        ],
        [{"prompt_ids": str(PROMPT), "response_ids": str(tail)} for tail in TAILS],
        [
            {
                "input_ids": [0, *PROMPT, *t],
                "attention_mask": [0] + [1] * 350,
                "response_mask": [1] * 50,
            }
            for t in TAILS
        ],
    ],
)
def test_inspect_counts_tokens_and_draws(tmp_path, monkeypatch, capsys, rows):
    monkeypatch.chdir(tmp_path)
    Path("a.json").write_text(json.dumps(rows))
    cli.main(["inspect", "a.json", "--recipe", "none"])
    table = {
        words[0]: words[1]
        for line in capsys.readouterr().out.splitlines()
        if len(words := line.split()) > 1
    }
    assert (table["padded"], table["packed"], table["shared"]) == ("1,400", "1,400", "500")
    assert Path("a-packing.png").read_bytes().startswith(b"\x89PNG")


def test_inspect_names_ids_that_are_not_integers(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt_ids": [1.0, 2.0], "response_ids": [3]}')
    with pytest.raises(
        SystemExit, match="line 1: prompt_ids is a list, so it must hold integer token ids"
    ):
        cli.main(["inspect", str(tmp_path / "a.jsonl")])
