"""Episodes on SmolLM2's tokenizer, with a script in place of the model."""

import asyncio
import json
import time
from typing import ClassVar

import numpy as np
import pytest
from transformers import AutoTokenizer

from examples.calculator import Calculator
from rlpack import Environment
from rlpack.data.calls import Limits
from rlpack.data.examples import Example
from rlpack.data.rows import Row
from rlpack.data.templates import Template
from rlpack.errors import EpisodeError
from rlpack.rollout.engine import Job, Sample, Sampling
from rlpack.rollout.playing import Player
from rlpack.trainer.collecting import Group, as_episodes

END = 2
SAMPLING = Sampling(max_new_tokens=200, stop=(END,), temperature=1.0)
FORGETTING_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content.split('</think>')[-1] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)


@pytest.fixture
def tokenizer(smol):
    return AutoTokenizer.from_pretrained(smol)


def play(tokenizer, environment, script, arguments=None, tools=None, **options):
    """The script is written a character at a time, which no tokenizer would give back."""
    template = Template(tokenizer, arguments=arguments)
    example = Example("What is 6 x 7?", "42", Row({"level": 3}, "a.csv, line 2"), tools=tools)
    turns = iter(script)
    shown = []

    def generate(jobs, sampling):
        text = next(turns)
        ids = [token for sign in text for token in tokenizer.encode(sign)] + [END]
        shown.append(jobs[0].prompt.tolist())
        cut = ids[: sampling.max_new_tokens]
        return [
            Sample(np.array(cut), np.full(len(cut), -1.0, np.float32), cut != ids) for _ in jobs
        ]

    jobs = [Job(np.array(template.encode([example])[0]), (member,)) for member in range(2)]
    player = Player(template=template, environment=environment, **{"max_turns": 9} | options)
    chats = player.play([example] * 2, jobs, generate, SAMPLING)
    return chats, as_episodes([Group(chats, [0, 1])]), shown


class Asking(Environment):
    async def reply(self, response):
        await asyncio.sleep(0)
        return None if "42" in response else "Are you sure?"

    def reward(self, response):
        return float(self.answer in response)


def test_an_episode_is_one_sample_of_exactly_the_sampled_ids(tokenizer):
    script = ["Forty-one", "Forty-three", "42"]
    (chat, _), episodes, shown = play(tokenizer, Asking, script)
    first = episodes.select(np.array([0]))
    assert len(episodes) == 2
    assert chat.rewards == {"environment": 1.0}
    assert first.trained.sum() == sum(len(text) + 1 for text in script)
    assert tokenizer.decode(first.tokens[first.trained]) == "".join(
        f"{t}<|im_end|>" for t in script
    )
    assert all(first.tokens.tolist()[: len(prompt)] == prompt for prompt in shown)
    whole = [{"role": "user", "content": chat.example.prompt}, *chat.turns]
    expected = tokenizer.apply_chat_template(whole, tokenize=False)
    assert tokenizer.decode(first.tokens) + "\n" == expected


def test_where_the_template_forgets_each_turn_is_a_sample(tokenizer):
    tokenizer.chat_template = FORGETTING_TEMPLATE
    script = ["a</think>41", "b</think>43", "c</think>42"]
    _, episodes, shown = play(tokenizer, Asking, script, arguments={"opening": "<think>"})
    assert episodes.owners.tolist() == [0, 0, 0, 1, 1, 1]
    assert episodes.mask.sum(1).tolist() == [36, 36]
    for turn, prompt in enumerate(shown):
        sample = episodes.select(np.array([turn]))
        assert sample.tokens[~sample.trained].tolist() == prompt
        assert tokenizer.decode(prompt).endswith("assistant\n<think>")
        assert "</think>" not in tokenizer.decode(prompt)


@pytest.mark.parametrize(
    ("script", "options", "turns"),
    [
        (["no"] * 9, dict(max_turns=3), 3),
        (["no"] * 9, dict(max_tokens=270), 2),
        (["no", "o" * 300, "42"], {}, 2),
    ],
)
def test_each_limit_cuts_an_episode_short(tokenizer, script, options, turns):
    (chat, _), _, _ = play(tokenizer, Asking, script, **options)
    assert chat.is_cut_short
    assert len(chat.responses) == turns


def test_an_environment_can_make_the_prompt_from_the_row(tokenizer):
    class Levelled(Asking):
        def open(self, prompt, answer, row):
            self.answer = answer
            return f"Level {row['level']}: {prompt}"

    _, _, shown = play(tokenizer, Levelled, ["42"])
    assert "user\nLevel 3: What is" in tokenizer.decode(shown[0])


@pytest.mark.parametrize(
    ("failure", "message"),
    [(lambda: 1 / 0, "raised ZeroDivisionError"), (lambda: time.sleep(60), "took over 0.2 s")],
)
def test_a_failure_names_the_episode_and_closes_every_environment(tokenizer, failure, message):
    class Failing(Asking):
        closed: ClassVar = []

        def reply(self, response):
            return failure()

        def close(self):
            self.closed.append(self)

    with pytest.raises(EpisodeError, match=f"(?s)reply {message}.* a.csv, line 2.*Forty"):
        play(tokenizer, Failing, ["Forty"], limits=Limits(seconds=0.2, retries=5))
    assert len(Failing.closed) == 2


@pytest.mark.parametrize(
    ("expression", "result"),
    [("6 * (3 + 4)", "42"), ("1/0", "error"), ("__import__('os')", "error"), ("9**9**9", "error")],
)
def test_the_calculator(tokenizer, expression, result):
    arguments = {"name": "calculate", "arguments": {"expression": expression}}
    call = f"<tool_call>{json.dumps(arguments)}</tool_call>"
    (chat, _), _, _ = play(
        tokenizer, Calculator, [call, r"\boxed{42}"], tools=list(Calculator.tools)
    )
    assert chat.turns[1]["role"] == "tool"
    assert chat.turns[1]["content"].startswith(result)
    assert chat.rewards == {"environment": 1.0}
