"""Where a response's final answer stands. What that answer is worth is for the maths checker.

math-verify can search a response too, but it prefers any number near the word "answer" to the
last one, knows no `####`, reads two prices as a formula, and is slow on unclosed braces. Every
search here takes linear time, or looks at a bounded part of the text.
"""

import re
from decimal import Decimal
from typing import Any

MAX_ANSWER_CHARACTERS = 1000

MINUS_SIGNS = re.compile(r"[\u2212\ufe63\uff0d]|(?<![\w)])\u2013(?=\\?[$\d])")
THOUSANDS_SEPARATOR = re.compile(
    r"(?<=\d)(?:\\[,;: ]|\{,\}|,\\!\s?|[~\u00a0\u2009\u202f])(?=\d{3}(?!\d))"
)
SCALE_EXPONENTS = {"thousand": "e3", "million": "e6", "billion": "e9"}
SCALE_WORD = re.compile(r"(?<=\d) ?(?P<text>\\text\{ ?)?(?P<word>thousand|million|billion)\b")
SPECIAL_TOKEN = re.compile(r"<\|\w+\|>")
DECORATION = re.compile(
    r"^(?:\\approx|≈)|\\?[$€£¥₹]|\\[()\[\]]"  # "about", currency signs, and a formula's ends
    r"|^\*+|(?<![\d)])\*\*|\*\*(?![\d(])"  # Markdown's emphasis, but not a power
)
LATEX_SPACE = re.compile(r"(?<!\\)\\(?:[,;:! ]|q?quad\b)")
TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm)|mbox)\s*\{([^{}]*)\}")

BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox) ?\{)|\\.|[{}]")
# Before a number, but not before the number of a Markdown heading, as in "#### 2. Result".
HASHES = re.compile(r"####[\s*]*+(?=[-+$€£\\(.]{0,5}(?:\d|[dt]?frac|sqrt))(?!\d++[.)] +\**[A-Z])")
PROSE_BEGINS = re.compile(
    r"""\n | [.!?](?=\s|\Z) | [,;:](?=\s+\D) | \s[(\#] | <[/|]
    | [\s/](?!(?:or|and)\s+-?\d|pi\b|sqrt\b)(?:a\s)?[^\W\d_]{2}""",
    re.VERBOSE,
)
FORMULA = re.compile(
    r"\$\$[^$]+\$\$|\\\[.+?\\\]|\\\(.+?\\\)"
    # Two prices are no formula: the closing sign follows no space, and precedes no digit.
    r"|(?<![\\\d])\$(?!\s)(?:\\\$|[^$\n])+(?<![\s\\])\$(?!\d)",
    re.DOTALL,
)
# A number with all that is joined to it, so that no part of 3/4 or 2^{10} is taken for the whole.
TERM = re.compile(
    r"""(?:(?<![\w)])-)?
    (?: \d | [√π²³¹⁰⁴-⁹¼-¾⅐-⅞] | \^-? | \\(?!n\b)[a-zA-Z]+
      | (?<=[\w^}])\{(?:[^{}]|\{[^{}]*+\})*+\}
      | (?<![a-zA-Z.])\.(?=\d)
      | (?<=[\d}])(?:[,/:]|[ ]/[ ])(?=\d)
      | (?<=\d)[eE][-+]?(?=\d)
      | (?<=\d)(?<!\d{4})[ ](?=\d{3}(?!\d))
    )++""",
    re.VERBOSE,
)
PLAIN_NUMBER = re.compile(
    r"[-+]? ?(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,3})?"
)
WORD = r"(?!sqrt|sin|cos|tan|log|exp|not\b)[^\W\d_]{3,}"
NUMBER_AMID_WORDS = re.compile(
    rf"(?:{WORD}:? (?:[^\W\d_]+:? )*)?(?P<number>{PLAIN_NUMBER.pattern})(?: {WORD}(?: [^\W\d_]+)*)?"
)


def final_answer(response: str) -> str | None:
    """Return the last box or what follows the last `####`, or else the last number or formula."""
    text = _standard_notation(SPECIAL_TOKEN.sub("\n", response))
    marked = [found for found in (_last_box(text), _after_hashes(text)) if found]
    answer = max(marked)[1] if marked else _last_maths(text)
    if answer is None or len(answer) > MAX_ANSWER_CHARACTERS:
        return None
    return _bare(answer)


def reference_answer(answer: Any) -> str:
    """Return all that follows the last `####` or `A:` of a worked solution, or its last box."""
    text = _standard_notation(str(answer))
    text = re.split(r"####|\nA:", text)[-1]
    box = _last_box(text)
    return _bare(box[1] if box else text)


def plain_number(answer: str) -> Decimal | None:
    """Return the value of an answer such as `-1,200.5` or `4E+02`, or None for any other."""
    if not PLAIN_NUMBER.fullmatch(answer):
        return None
    return Decimal(answer.replace(",", "").replace(" ", ""))


def _standard_notation(text: str) -> str:
    text = MINUS_SIGNS.sub("-", text)
    # As an exponent, since "2 million" would otherwise be 2 of a unit.
    text = SCALE_WORD.sub(
        lambda scale: SCALE_EXPONENTS[scale["word"]] + (scale["text"] or ""), text
    )
    return THOUSANDS_SEPARATOR.sub(",", text)


def _bare(answer: str) -> str:
    """Drop currency signs, emphasis and spacing, and the words around a lone number."""
    answer = LATEX_SPACE.sub(" ", answer.replace(r"\\", r"\\ "))
    answer = DECORATION.sub("", answer.strip())
    answer = " ".join(answer.split()).rstrip(".")
    words = " ".join(TEXT_COMMAND.sub(r" \1 ", answer).split())
    if not words:
        return ""
    if len(words) > MAX_ANSWER_CHARACTERS:
        return answer
    lone = NUMBER_AMID_WORDS.fullmatch(words)
    return lone["number"] if lone else answer


def _last_box(text: str) -> tuple[int, str] | None:
    """Return the place and content of the last box that is closed and not empty."""
    boxes = []
    open_braces = []
    for brace in BRACE.finditer(text):
        if brace["box"] or brace[0] == "{":
            open_braces.append(brace)
        elif brace[0] == "}" and open_braces:
            opening = open_braces.pop()
            if opening["box"]:
                boxes.append((opening.end(), brace.start()))
    for start, end in sorted(boxes, reverse=True):
        content = text[start:end]
        if len(content) > MAX_ANSWER_CHARACTERS or _bare(content):
            return start, content
    return None


def _after_hashes(text: str) -> tuple[int, str] | None:
    """Return the place and text of the maths after the last `####`."""
    starts = [mark.end() for mark in HASHES.finditer(text)]
    if not starts:
        return None
    start = starts[-1]
    rest = text[start : start + MAX_ANSWER_CHARACTERS + 1]
    for prose in PROSE_BEGINS.finditer(rest):
        maths = rest[: prose.start()]
        if maths.count("{") == maths.count("}"):  # not the words inside \text{...}
            return start, maths.rstrip(",;:")
    return start, rest


def _last_maths(text: str) -> str | None:
    """Return the result of the formula that holds the last digit, or else the last term."""
    last_digit = max(text.rfind(digit) for digit in "0123456789")
    if last_digit < 0:
        return None
    # Wider than any answer, so that a term which the window cuts is refused as too long.
    reach = 2 * MAX_ANSWER_CHARACTERS
    start = max(last_digit - reach, 0)
    window = text[start : last_digit + reach]
    for formula in FORMULA.finditer(window):
        if formula.start() <= last_digit - start < formula.end():
            result = re.split(r"=|\\approx", formula[0])[-1]
            return result.partition(r"\end{align")[0]
    terms = TERM.findall(DECORATION.sub("", window))
    return next((term for term in reversed(terms) if re.search(r"\d", term)), None)
