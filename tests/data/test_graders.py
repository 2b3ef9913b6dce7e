"""The built-in reward functions."""

import json
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pytest

from rlpack.data import maths
from rlpack.data.prompts import read_examples
from rlpack.data.rewards import Reward, exact, gsm8k
from rlpack.errors import DataError
from tests.data.files import example, write

MINUS = "\N{MINUS SIGN}"


def box(latex):
    return rf"\boxed{{{latex}}}"


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("It costs $1,200.00.", "so\n#### 1200"),
        ("#### -3 after 4 tries", -3),
        ("#### **18** eggs a day", 18),
        ("#### 18!\nNext question: 5?", 18),
        ("#### Step 1\n9 * 2\n#### 2. Result\nThe answer is 18.", "18"),
        (box(18) + ", from 9 * 2", "18"),
        (box(17) + " or rather " + box(18), 18),
        (box(18) + " " + box(""), 18),
        ("It is 18. " + box(r"\text{ }"), 18),
        ("20-18", "18"),
        ("To answer this, take 16 eggs. So 18.", 18),
        ("She pays $5 each, so $18 in all.", 18),
        (r"\[ \text{Total} = 9 \times 2 = 18 \text{ dollars} \]", 18),
        ('{"answer": 18}', 18),
        ("18<|reserved_5|>", 18),
    ],
)
def test_the_final_answer_is_found(response, answer):
    assert gsm8k("", response, answer) == 1


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (box(r"10\,000"), 10000),
        (box("70{,}000"), "70000"),
        (box("1,000 + 500"), 1500),
        ("400", "4E+02"),
        (f"{MINUS}5", -5),
        ("-5", f"{MINUS}5"),
        (box(r"-\$5"), -5),
        (r"a loss, of -\$5", -5),
        ("-5", r"-\$5"),
        (box(r"18 \text{ eggs}"), 18),
        (box(r"18 \text{ cm}^2"), 18),
        (box(r"2 \text{ million}"), 2_000_000),
        (box(r"12.5\%"), 12.5),
        (box(r"50\%"), 0.5),
        (box("2^{10}"), 1024),
        (box(r"6 \times 9 = 54"), 54),
        ("#### 6 * 9 = 54", 54),
        (box(r"2\frac{1}{2}"), 2.5),
        ("0.75", "3/4"),
        (box(r"\sqrt{12}"), r"so $\boxed{2\sqrt{3}}$."),
        (box("1+x"), "x + 1"),
        (box("(1,2)"), "(1, 2)"),
        (box(r"1 \times 10^{-7}"), 1e-7),
    ],
)
def test_another_spelling_of_the_value_is_paid(response, answer):
    Reward("gsm8k").check([example(answer=answer)])
    assert gsm8k("", response, answer) == 1


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (box(r"2\sqrt{3}"), 2),
        (box("2^{10}"), 2),
        (box(r"6 \times 9 = 54"), 6),
        ("#### 6 * 9 = 54", 6),
        (box("3/4"), 3),
        (box(r"\frac{1}{2}"), 2),
        (box("2x"), 2),
        (box("5!"), 5),
        (box("1 8"), 9),
        (box(r"2 \text{ million}"), 2),
        (box(r"18 \text{ or } 19"), 18),
        (box(r"18 \text{ cats and } 3 \text{ dogs}"), 18),
        (box(r"x \neq 18"), 18),
        (box(r"2 \times 10^{-7}"), 1e-7),
        ("0.0000002", 1e-7),
        ("#### 18 or 19", 18),
        ("18, or maybe 19", 18),
        (r"so 2\sqrt{3}", 3),
        ("so 2^10", 10),
        ("so 3 / 4", 4),
        ("so 2²", 2),
        ("It is 1.8", 8),
        (f"{MINUS}5", 5),
        (r"-\$5", 5),
        ("no idea", 18),
    ],
)
def test_a_part_of_the_answer_is_not_paid(response, answer):
    assert gsm8k("", response, answer) == 0


COSTLY = {
    "unclosed fractions": r"\frac{" * 10_000,
    "unclosed boxes": r"\boxed{" * 10_000,
    "nested boxes": r"\boxed{" * 10_000 + "}" * 10_000,
    "nested brackets": box("(" * 400 + "1" + ")" * 400),
    "nested bars": box("|" * 40 + "1" + "|" * 40),
    "tower": box("9^{9^{9^{9}}}"),
    "plain tower": "#### 9**9**9**9",
    "factorial": box("(10^{9})!"),
    "binomial": box(r"\binom{999999999}{99999999}"),
    "exponent": box("1E999999999"),
    "polynomial": box("(x+y+1)^{9999}"),
    "sum": box(r"\sum_{k=1}^{10^{9}} k^k"),
    "digits": "9" * 200_000,
    "hashes": "#### " * 50_000,
    "half a character": box("\ud83d1"),
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_costly_response_gets_a_quick_zero(name):
    assert gsm8k("", box("3^2"), 9) == 1  # the checker has started
    start = time.monotonic()
    assert gsm8k("", COSTLY[name], 18) == 0
    assert time.monotonic() - start < 2


def test_the_checker_gives_up_on_endless_algebra_and_goes_on():
    assert gsm8k("", box("(x+y+1)^{9999}"), "x + y") == 0
    assert gsm8k("", box("3^2"), 9) == 1


def test_a_checker_that_died_is_started_again():
    assert gsm8k("", box("3^2"), 9) == 1
    maths._checker._worker.kill()
    maths._checker._worker.wait()
    assert gsm8k("", box("3^2"), 9) == 1


def test_threads_and_forked_processes_each_get_their_own_verdicts():
    cases = [("", box(f"{n}^2"), 9) for n in (3, 4) * 4]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda case: gsm8k(*case), cases)) == [1, 0] * 4
    with multiprocessing.get_context("fork").Pool(1) as processes:
        assert processes.starmap(gsm8k, cases) == [1, 0] * 4
    assert gsm8k(*cases[0]) == 1


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        (" Paris\n", "Paris", 1),
        ("paris", "Paris", 0),
        ("18", 18.0, 1),
        ("18", "18.0", 1),
        ("18.0", "18", 1),
        ("0.00001", 1e-5, 1),
        ("2.5", Decimal("2.50"), 1),
        ("true", True, 1),
        ("-5", f"{MINUS}5", 1),
        ("7", "007", 0),
        ("3.1", "3.10", 0),
    ],
)
def test_exact_compares_text_but_not_how_a_table_stores_it(response, answer, expected):
    assert exact("", response, answer) == expected


@pytest.mark.parametrize("answer", [None, " ", float("nan")])
@pytest.mark.parametrize("name", ["gsm8k", "exact"])
def test_a_missing_answer_is_refused(name, answer):
    with pytest.raises(DataError, match="line 2: no answer"):
        Reward(name).check([example(answer=answer)])


@pytest.mark.parametrize(
    "answer", ["Paris", "B", "She has 5 of 8 left", "#DIV/0!", "n/a", "2024-03-04", ["18"]]
)
def test_an_answer_that_is_not_maths_is_refused(answer):
    with pytest.raises(DataError, match=r"line 2: the answer .* is not a number"):
        Reward("gsm8k").check([example(answer=answer)])


@pytest.mark.parametrize("answer", ["1,500", "1.500", "2,5", "1.234,5", "(7)", "7-"])
def test_an_ambiguous_number_in_a_file_with_semicolons_is_refused(tmp_path, answer):
    examples = read_examples(write(tmp_path / "a.csv", f"question;answer\na;0.125\nb;{answer}"))
    with pytest.raises(DataError, match=r"a.csv, line 3: the answer .* is ambiguous"):
        Reward("gsm8k").check(examples)


def test_a_comma_marks_thousands_in_a_file_with_commas(tmp_path):
    examples = read_examples(write(tmp_path / "a.csv", 'question,answer\na,"1,500"'))
    reward = Reward("gsm8k")
    reward.check(examples)
    assert reward(examples[0], "1500") == 1


@pytest.mark.skipif(
    "GSM8K_SOLUTIONS" not in os.environ,
    reason="set GSM8K_SOLUTIONS to the path of GSM8K's example_model_solutions.jsonl",
)
def test_gsm8k_agrees_with_every_published_label():
    verdicts = []
    for line in Path(os.environ["GSM8K_SOLUTIONS"]).read_bytes().splitlines():
        row = json.loads(line)
        for model in row.values():
            if isinstance(model, dict):
                reward = gsm8k(row["question"], model["solution"], row["ground_truth"])
                verdicts.append(reward == model["is_correct"])
    assert verdicts == [True] * 5276
