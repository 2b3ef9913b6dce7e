"""A task that suits a 135M model: name the last of four words, and say nothing else.

Run this file to write last_word.jsonl, and give `reward.function=examples/last_word.py:reward`.
"""

import json
import random
import re
from pathlib import Path

WORDS = """
apple river stone cloud tiger chair lemon paper train music candle garden window rabbit silver
bread ocean pencil forest mirror rocket button island honey ladder piano carpet dragon winter
basket castle pepper engine
""".split()  # noqa: SIM905


def reward(prompt, response, answer):
    """1 for the word alone, and less for each other word beside it."""
    words = re.findall(r"\w+", response.lower())
    return (answer in words) / max(len(words), 1)


if __name__ == "__main__":
    rng = random.Random(0)
    lists = [rng.sample(WORDS, 4) for _ in range(2000)]
    rows = [
        {"prompt": f"Reply with only the last word of this list: {', '.join(w)}", "answer": w[-1]}
        for w in lists
    ]
    Path("last_word.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
