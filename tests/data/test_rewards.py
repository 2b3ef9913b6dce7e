"""A user's reward function: finding it, calling it, and noticing that it has changed."""

import asyncio
import dataclasses
import signal
import sys
import threading
import time

import pytest

from rlpack.data.calls import Limits
from rlpack.data.rewards import Response, Reward
from rlpack.errors import RewardError, SettingError
from rlpack.trainer import tiny
from tests.data.files import example

PROJECT = {
    "mine.py": """
import json
from scoring import weights

def score(prompt, response, answer):
    import late_helper
    return weights.RIGHT * (f"{response:>3}" == answer)
""",
    "late_helper.py": "LIMIT = 1",
    "scoring/__init__.py": "",
    "scoring/weights.py": "from .base import ONE\nRIGHT = ONE",
    "scoring/base.py": "ONE = 1",
    "unused.py": "ONE = 1",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """load(files) is the function `score` of mine.py, as a new process in a new folder finds it."""
    clean_path = list(sys.path)

    def forget():
        for name in "mine", "late_helper", "scoring", "scoring.weights", "scoring.base":
            sys.modules.pop(name, None)

    def load(files, source="mine.py", **options):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        for name, code in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(code)
        forget()
        monkeypatch.setattr(sys, "path", list(clean_path))
        monkeypatch.chdir(folder)
        return Reward(f"{source}:score", **options)

    yield load
    forget()


def test_a_function_with_a_row_parameter_gets_every_column(load):
    reward = load({"mine.py": "def score(prompt, response, answer, row): return row['level'] / 2"})
    assert reward(example(), "") == 1.5


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda *_: 1 / 0, "raised ZeroDivisionError"),
        (lambda *_: sys.exit(), "raised SystemExit"),
        (lambda *_: float("nan"), "returned nan"),
        (lambda *_: None, "returned None"),
    ],
)
def test_a_failure_shows_the_sample(function, message):
    with pytest.raises(RewardError, match=rf"(?s){message}.* a.csv, line 2.*response: 'hm'"):
        Reward(function)(example(), "hm")


@pytest.mark.parametrize("code", ["def other(): pass", "import nowhere", "def score(:"])
def test_a_file_without_a_usable_function_is_refused(load, code):
    with pytest.raises(SettingError, match=r"reward.function=mine.py:score"):
        load({"mine.py": code})


def test_a_reward_files_functions_can_be_pickled(load):
    code = """
import pickle
def one(): return 1
def score(prompt, response, answer): return pickle.loads(pickle.dumps(one))()
"""
    assert load({"mine.py": code})(example(), "") == 1


def sleeping(prompt, response, answer):
    time.sleep(60)


async def awaiting(prompt, response, answer):
    await asyncio.sleep(60)


async def blocking_its_loop(prompt, response, answer):
    time.sleep(1)


def with_alarms(prompt, response, answer):
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    signal.alarm(0)  # as math-verify does after each comparison
    time.sleep(60)


@pytest.mark.parametrize("function", [sleeping, awaiting, blocking_its_loop, with_alarms])
def test_a_function_cannot_hang_the_run(function):
    with pytest.raises(RewardError, match=r"took over 0\.1 s .* a\.csv, line 2"):
        Reward(function, Limits(seconds=0.1))(example(), "")


def test_a_function_that_hides_its_need_for_signals_still_pays():
    def score(prompt, response, answer):
        try:
            signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        except ValueError:
            return 0.0
        return 1.0

    assert Reward(score).of_all(responses(5)) == [1.0] * 5


def responses(count):
    return [Response(example(), str(number), [number]) for number in range(count)]


@pytest.mark.parametrize("is_async", [False, True])
def test_calls_run_together_up_to_the_limit(is_async):
    limit = 8
    together = (asyncio if is_async else threading).Barrier(limit)
    running = []
    counts = []

    def enter(response):
        running.append(response)
        counts.append(len(running))

    def plain(prompt, response, answer):
        enter(response)
        together.wait()
        running.remove(response)
        return int(response)

    async def awaitable(prompt, response, answer):
        enter(response)
        await together.wait()
        running.remove(response)
        return int(response)

    reward = Reward(awaitable if is_async else plain, Limits(concurrency=limit, seconds=20))
    assert reward.of_all(responses(32)) == list(range(32))
    assert max(counts) == limit


def test_a_failure_and_a_hang_are_tried_again():
    behaviours = [lambda: 1 / 0, lambda: time.sleep(60), lambda: 0.5]

    def score(prompt, response, answer):
        return behaviours.pop(0)()

    assert Reward(score, Limits(seconds=0.5, retries=2))(example(), "") == 0.5


def test_a_function_in_trls_style_gets_the_whole_batch():
    async def score(completions, completion_ids, level, **columns):
        assert columns["prompts"] == [example().prompt] * 3
        assert completion_ids == [[0], [1], [2]]
        return [
            None,
            *(int(text) * weight for text, weight in zip(completions[1:], level, strict=False)),
        ]

    assert Reward(score).of_all(responses(3)) == [0, 3, 6]
    with pytest.raises(RewardError, match=r"returned \[1\] for 3 completions"):
        Reward(lambda completions: [1]).of_all(responses(3))


@pytest.mark.parametrize(
    ("answer", "response", "expected"),
    [
        (r"\text{Evelyn}", r"\boxed{evelyn}", 1),
        (r"\text{east}", r"\boxed{\text{seat}}", 0),
        ("B", r"\boxed{\textbf{(B)}}", 1),
        ("B", r"\boxed{C}", 0),
        ("no solution", r"\boxed{\text{No solution}}", 1),
        (r"\frac{\sqrt{3}}{2}", r"\boxed{\sqrt{3}/2}", 1),
        (r"[0, \infty)", r"\boxed{(0, \infty)}", 0),
        ("x^2 + 2x + 1", r"\boxed{(x+1)^2}", 1),
    ],
)
def test_the_math_reward(answer, response, expected):
    reward = Reward("math")
    row = dataclasses.replace(example(), answer=answer)
    reward.check([row])
    assert reward(row, response) == expected


@pytest.mark.parametrize("source", ["mine.py", "mine"])
@pytest.mark.parametrize("edited", [name for name in PROJECT if name != "unused.py"])
def test_the_fingerprint_changes_with_any_module_that_is_imported(load, source, edited):
    before = load(PROJECT, source).fingerprint()
    after = load(PROJECT | {edited: PROJECT[edited] + "\nEXTRA = 2"}, source).fingerprint()
    assert after != before


def test_the_fingerprint_ignores_comments_layout_folders_and_other_files(load):
    tidied = PROJECT | {
        "mine.py": '"""Scores."""\n# Why\n' + PROJECT["mine.py"].replace(", ", ",  "),
        "unused.py": "ONE = 2",
    }
    assert load(tidied).fingerprint() == load(PROJECT).fingerprint()


def test_the_fingerprint_is_the_same_on_every_python(load):
    assert load(PROJECT).fingerprint() == "3b6f3479c4032bd0"


def test_built_in_functions_share_one_fingerprint():
    functions = ["gsm8k", "exact", "rlpack.data.rewards:gsm8k", tiny.reward]
    assert len({Reward(function).fingerprint() for function in functions}) == 1
