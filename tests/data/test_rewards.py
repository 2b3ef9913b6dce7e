"""Reward functions."""

import pytest

from rlpack.data import rewards
from rlpack.data.prompts import Example
from rlpack.data.tables import Row


def example(prompt="p", answer="1"):
    return Example(prompt, answer, Row({"level": 3}, "a.csv, line 2"))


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
    with pytest.raises(ValueError, match="line 2: the answer 'Paris' is not a number"):
        rewards.Reward("gsm8k").check([example(answer="Paris")])


def test_a_reward_file_can_be_pickled_and_cannot_hang_the_run(tmp_path):
    lines = ["import pickle, time", "def wait(seconds): time.sleep(seconds); return 1"]
    lines += [
        "def score(prompt, response, answer): return pickle.loads(pickle.dumps(wait))(float(response))"
    ]
    (tmp_path / "mine.py").write_text("\n".join(lines))
    assert rewards.Reward(f"{tmp_path}/mine.py:score")(example(), "0") == 1
    with pytest.raises(ValueError, match=r"took over 0\.1 s .* a\.csv, line 2"):
        rewards.Reward(f"{tmp_path}/mine.py:score", timeout_seconds=0.1)(example(), "60")
