"""The built-in reward functions, and the answers on which they could never pay."""

import re
from decimal import Decimal
from math import isnan
from typing import Any

from rlpack.data import answers, maths
from rlpack.data.examples import Example
from rlpack.data.messages import Prompt
from rlpack.errors import DataError

WHOLE_NUMBER_WITH_ZEROS = re.compile(r"(-?\d+)\.0+")
TEXT_WRAPPER = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox) ?\{([^{}]*)\}")
ONLY_WORDS = re.compile(r"\(?((?:[^\W\d_]|[ '])+)\)?")
MATHS_SIGN = re.compile(r"[\d\\+^=<>π∞]|\b[a-z] ?[-/] ?[a-z]\b|^-?[a-z]$")
SEVERAL_WORDS = re.compile(r"(?<![\\\w])[^\W\d_]{3,} [^\W\d_]{2,}")
ERROR_CELL = re.compile(r"#[A-Z/0]+[!?]?|n/a")  # such as a spreadsheet's #DIV/0!
ACCOUNTANTS_NEGATIVE = re.compile(r"\(\d[\d.]*\)|\([1-9]\d{0,2}(,\d{3})+\.\d+\)|\d[\d.,]*-")
DATE = re.compile(r"\d{4}-\d\d-\d\d.*|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?-[A-Z][a-z]{2}(-\d+)?")
THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
DECIMAL_COMMA = re.compile(r"[-+]?\d[\d. ]*,\d+(?:[eE][-+]?\d+| ?%)?")
POINTS_FOR_THOUSANDS = re.compile(r"[-+]?\d{1,3}(?:(?:\.\d{3}){2,}|(?:\.\d{3})+,\d+)")


def gsm8k(prompt: Prompt, response: str, answer: Any) -> float:
    """Return 1 if the response's final answer has the value of `answer`, and otherwise 0.

    Args:
        prompt: Not used.
        response: Its final answer is the last `\\boxed{}` or what follows the last `####`, or
            else its last number.
        answer: A number, an expression in LaTeX, or a solution that marks one in those ways.
    """
    given = answers.final_answer(response)
    if not given:
        return 0.0
    return float(maths.same_value(answers.reference_answer(answer), given))


def math(prompt: Prompt, response: str, answer: Any) -> float:
    """As `gsm8k`, for answers that may also be words or letters, such as `\\text{Evelyn}` or `(B)`.

    Those count whatever their case, spacing, brackets and `\\text` commands.
    """
    given = _as_words(answers.final_answer(response) or "")
    if given and given == _as_words(answers.reference_answer(answer)):
        return 1.0
    # To math-verify a word is a product of letters, equal to any other order of them.
    return gsm8k(prompt, response, answer) if is_maths(answer) else 0.0


def _as_words(text: str) -> str:
    """Empty unless it is words and nothing else."""
    plain = TEXT_WRAPPER.sub(r"\1", text).strip(" .$")
    words = ONLY_WORDS.fullmatch(plain)
    return " ".join(words[1].casefold().split()) if words else ""


def is_maths(answer: Any) -> bool:
    """Whether an answer is a number or a formula."""
    reference = answers.reference_answer(answer)
    is_scalar = not isinstance(answer, list | dict)
    return is_scalar and _looks_like_maths(reference) and not _is_a_word(reference)


def _is_a_word(reference: str) -> bool:
    return len(_as_words(reference)) > 2


def exact(prompt: Prompt, response: str, answer: Any) -> float:
    """Return 1 if the response is the answer, outer white space aside, and otherwise 0.

    A table with one decimal or one gap in a column turns its 18 into 18.0, so those are the same.
    """
    given = _exact_form(response)
    if given == _exact_form(str(answer)):
        return 1.0
    # An answer that is not text has no spelling of its own.
    if isinstance(answer, bool):
        return float(given.lower() == str(answer).lower())
    if isinstance(answer, float | Decimal):
        return float(answers.plain_number(given) == Decimal(str(answer)))
    return 0.0


def _exact_form(text: str) -> str:
    text = answers.MINUS_SIGNS.sub("-", text.strip())
    whole = WHOLE_NUMBER_WITH_ZEROS.fullmatch(text)
    return whole[1] if whole else text


def check_has_answer(example: Example) -> None:
    """Raise a `DataError` if the example's answer is missing or blank."""
    answer = example.answer
    is_nan = isinstance(answer, float) and isnan(answer)
    if answer is None or is_nan or not str(answer).strip():
        raise DataError(
            f"{example.row.where}: no answer; set data.answer_column or your own reward.function"
        )


def check_is_maths(example: Example) -> None:
    """Raise a `DataError` unless `gsm8k` can read the example's answer in just one way."""
    where = example.row.where
    reference = answers.reference_answer(example.answer)
    if isinstance(example.answer, list | dict) or not _looks_like_maths(reference):
        raise DataError(
            f"{where}: the answer {str(example.answer)[-60:]!r} is not a number or a formula; "
            "set reward.function"
        )
    if not isinstance(example.answer, str):
        return
    if ACCOUNTANTS_NEGATIVE.fullmatch(reference):
        raise DataError(
            f"{where}: the answer {reference!r} is ambiguous; "
            "write a negative number with its minus sign first, and no brackets"
        )
    if example.row.semicolons and THOUSANDS_OR_DECIMALS.fullmatch(reference):
        thousands = re.sub("[.,]", "", reference)
        decimals = reference.replace(",", ".")
        raise DataError(
            f"{where}: the answer {reference!r} is ambiguous in a file with semicolons, where a "
            f"comma may mark decimals or thousands; write {thousands} or {decimals}0"
        )
    has_decimal_comma = example.row.semicolons and DECIMAL_COMMA.fullmatch(reference)
    if has_decimal_comma or POINTS_FOR_THOUSANDS.fullmatch(reference):
        raise DataError(
            f"{where}: the answer {reference!r} is ambiguous; write numbers with a decimal point "
            "and no thousands separator, and put a space after each comma of a list"
        )


def _looks_like_maths(reference: str) -> bool:
    if len(reference) > answers.MAX_ANSWER_CHARACTERS:
        return False
    if ERROR_CELL.fullmatch(reference) or DATE.fullmatch(reference):
        return False
    outside_text = answers.TEXT_COMMAND.sub("", reference)
    return bool(MATHS_SIGN.search(reference)) and not SEVERAL_WORDS.search(outside_text)
