"""A user's reward function: finding it, calling it, and noticing that it has changed."""

import signal
import sys
import time

import pytest

from rlpack.data.rewards import Reward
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


def test_a_function_cannot_hang_the_run_even_if_it_has_alarms_of_its_own():
    def score(prompt, response, answer):
        signal.alarm(0)  # as math-verify does after each comparison
        time.sleep(60)

    with pytest.raises(RewardError, match=r"took over 0\.1 s .* a\.csv, line 2"):
        Reward(score, timeout_seconds=0.1)(example(), "")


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
