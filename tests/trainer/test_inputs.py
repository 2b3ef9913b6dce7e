"""Settings, data files and rewards: all that is read before a worker starts."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from rlpack import cli
from rlpack.data import rewards
from rlpack.data.prompts import Example, Prompts, read_examples
from rlpack.data.tables import Row
from rlpack.trainer import config
from rlpack.trainer.setup import Setup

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


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        ("It costs $1,200.00.", "so\n#### 1200", 1),
        ("#### -3 after 4 tries", -3, 1),
        (r"\boxed{18}, from 9 * 2", "18", 1),
        ("#### Step 1\n9 * 2\n#### 2. Result\nThe answer is 18.", "18", 1),
        ("20-18", "18", 1),
        (r"\boxed{70{,}000}", "70000", 1),
        (r"\boxed{3/4}", "3", 0),
        (r"\boxed{\frac{1}{2}}", "2", 0),
        ("400", "4E+02", 1),
        ("18, or maybe 19", "18", 0),
        ("It is 1.8", "8", 0),
        ("no idea", "18", 0),
    ],
)
def test_gsm8k(response, answer, expected):
    assert rewards.gsm8k("", response, answer) == expected


def test_a_users_reward_is_found_and_checked(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def score(prompt, response, answer, row): return row['level'] / float(response)"
    )
    reward = rewards.Reward(f"{tmp_path}/mine.py:score")
    assert reward(example(), "2") == 1.5
    for response, message in ("0", "raised ZeroDivisionError"), ("nan", "returned nan"):
        with pytest.raises(
            ValueError, match=rf"(?s){message}.* a.csv, line 2.*response: '{response}'"
        ):
            reward(example(), response)
    with pytest.raises(ValueError, match="line 2: the answer '3/4' is not a number"):
        rewards.Reward("gsm8k").check([example(answer="3/4")])


def test_a_reward_file_can_be_pickled_and_cannot_hang_the_run(tmp_path):
    lines = ["import pickle, time", "def wait(seconds): time.sleep(seconds); return 1"]
    lines += [
        "def score(prompt, response, answer): return pickle.loads(pickle.dumps(wait))(float(response))"
    ]
    (tmp_path / "mine.py").write_text("\n".join(lines))
    assert rewards.Reward(f"{tmp_path}/mine.py:score")(example(), "0") == 1
    with pytest.raises(ValueError, match=r"took over 0\.1 s .* a\.csv, line 2"):
        rewards.Reward(f"{tmp_path}/mine.py:score", timeout_seconds=0.1)(example(), "60")


@pytest.mark.parametrize(
    "text", ["~/données (1).jsonl", "2024_01", "a,b=c", "it's", "C:\\runs\\", "1e3"]
)
def test_text_settings_stay_as_typed(text):
    assert config.load([f"trainer.output_dir={text}"]).trainer.output_dir == text


def test_an_algorithm_chosen_by_name_has_its_own_defaults(tmp_path):
    (tmp_path / "a.yaml").write_text("algorithm: {name: grpo, clip: 0.3}")
    expected = config.load(["algorithm=grpo", "algorithm.clip=0.3"])
    assert (
        config.load([], tmp_path / "a.yaml")
        == config.load(["algorithm.name=grpo", "algorithm.clip=0.3"])
        == expected
    )
    assert config.load(["algorithm=ppo"], tmp_path / "a.yaml") == config.load(
        ["algorithm.clip=0.3"]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("trainer.stepz=3", "stepz"),
        ("+trainer.stepz=3", "stepz"),
        ("trainer.steps=many", "trainer.steps"),
        ("trainer.steps=0", "trainer.steps=0 must be between"),
        ("optim.lr=nan", "optim.lr=nan"),
        ("algorithm=dpo", "dpo"),
        ("packing.layout=sbhd", "packing.layout=sbhd is not one of thd, bshd"),
        ("algorithm=grpo rollout.group=1", "rollout.group"),
        ("data.path=a.csv", "set model.name"),
        ("parallel.tp=3", "tp=3 does not divide"),
        ("parallel.pp=4", "pp=4 does not divide"),
        ("parallel.ep=2", "dense"),
        ("packing.max_tokens=100", "max_tokens=128 would fit"),
        ("model.fp8=mxfp8", "mxfp8"),
        (
            "model.head_chunks.boundaries=[1,2] model.head_chunks.chunks=[1]",
            "model.head_chunks: .* equal length",
        ),
        ("reward.function=nowhere:f", "nowhere"),
    ],
)
def test_a_bad_setting_is_refused_before_ray_starts(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        Setup(config.load(settings.split()), tmp_path)


def test_presets_files_and_overrides_take_effect_in_that_order(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "algorithm: grpo\npreset: one_gpu\nrollout: {group: 3, prompts: 5}\noptim: {lr: 1e-4}"
    )
    loaded = config.load(["rollout.prompts=7"], tmp_path / "a.yaml")
    assert (loaded.algorithm.name, loaded.optim.lr, loaded.model.recompute) == ("grpo", 1e-4, True)
    assert (loaded.rollout.group, loaded.rollout.prompts) == (3, 7)
    assert config.load(["model.name=x"]).optim.lr < config.load().optim.lr
    cluster = config.load(["preset=two_nodes"])
    assert (
        config.rank_count(cluster) + cluster.rollout.workers == 16
        and cluster.algorithm.importance_sampling
    )


def test_held_out_prompts_are_never_trained_on(tmp_path):
    setup = Setup(config.load(["data.holdout=200"]), tmp_path)
    held_out = {e.prompt for e, _ in setup.held_out}
    assert len(held_out) == 200 and not held_out & {e.prompt for e, _ in setup.prompts.items}


def test_help_loads_nothing_heavy():
    code = "import sys, rlpack.cli; rlpack.cli._parser().print_help(); assert 'torch' not in sys.modules"
    assert (
        "inspect"
        in subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True
        ).stdout
    )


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
