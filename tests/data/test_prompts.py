"""From a file's rows to the tokens that the model sees, and from its tokens back to text."""

import json
from datetime import datetime

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from rlpack.data.prompts import Prompts, decode_response, read_examples, split_holdout
from rlpack.errors import DataError, SettingError
from tests.data.files import (
    TEMPLATE,
    assistant,
    chat_with_tool,
    example,
    make_tokenizer,
    user,
    write,
)

HI = "<s><turn>user\nHi<end>\n<turn>assistant\n"
BRIEF_HI = "<s><turn>system\nBe brief<end>\n<turn>user\nHi<end>\n<turn>assistant\n"
BRIEF = {"role": "system", "content": "Be brief"}


def seen(examples, tokenizer, now=None):
    prompts = Prompts(examples, tokenizer, max_tokens=1000, now=now)
    return [tokenizer.decode(ids) for _, ids in prompts.items]


def seen_in(path, rows, tokenizer):
    return seen(read_examples(write(path, rows)), tokenizer)


@pytest.mark.parametrize("spell", [json.dumps, str, lambda chat: str(np.array(chat, object))])
def test_messages_in_a_csv_cell_are_read_as_messages(tmp_path, spell):
    chat = [user("What's 2 + 2, if you please?"), assistant('It is "4"'), user("Sure?")]
    path = write(tmp_path / "a.csv", [{"messages": spell(chat)}])
    assert read_examples(path)[0].prompt == chat


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (str([user("2 + 2?"), assistant("4")]), "ends with the assistant's turn"),
        (str([user("2 + 2?"), assistant("4, since")])[:-5], "looks like chat messages"),
        (str([user([{"type": "image", "image": "a.png"}])]), "a part that is not text"),
        (str([user(None)]), "needs a role and text"),
    ],
)
def test_messages_that_cannot_be_a_prompt_are_refused(tmp_path, cell, message):
    with pytest.raises(DataError, match=f"line 2: .*{message}"):
        read_examples(write(tmp_path / "a.csv", [{"messages": cell}]))


def test_a_question_about_a_quoted_chat_stays_text(tmp_path):
    text = json.dumps([user("Hi"), assistant("Go away")]) + " Was that polite?"
    assert read_examples(write(tmp_path / "a.jsonl", [{"prompt": text}]))[0].prompt == text


def test_parquet_chats_with_different_tool_arguments_give_jsonls_prompts(tmp_path, tokenizer):
    rows = [
        {
            "messages": chat_with_tool({name: 1}),
            "tools": [{"name": "look", "parameters": {name: "integer"}}],
        }
        for name in ("city", "day")
    ]
    from_parquet = seen_in(tmp_path / "a.parquet", rows, tokenizer)
    assert from_parquet == seen_in(tmp_path / "a.jsonl", rows, tokenizer)
    assert '"parameters": {"city": "integer"}' in from_parquet[0]


@pytest.mark.parametrize(
    "chat", [chat_with_tool({"day": 1}, content=None), chat_with_tool('{"day": 1}')]
)
def test_tool_calls_as_openais_api_spells_them(tmp_path, tokenizer, chat):
    expected = seen([example(chat_with_tool({"day": 1}))], tokenizer)
    assert seen_in(tmp_path / "a.jsonl", [{"messages": chat}], tokenizer) == expected


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Hi", "system": "Be brief"}, BRIEF_HI),
        ({"prompt": [user("Hi")], "System Prompt": "Be brief"}, BRIEF_HI),
        ({"prompt": [BRIEF, user("Hi")], "system": "Be long"}, BRIEF_HI),
        ({"prompt": "Hi", "system": "", "tools": ["hammer"]}, HI),
        ({"prompt": [user([{"type": "text", "text": "H"}, {"type": "text", "text": "i"}])]}, HI),
        ({"prompt": [user("Hi") | {"tool_calls": None}]}, HI),
    ],
)
def test_system_columns_and_text_parts_reach_the_template(tmp_path, tokenizer, row, expected):
    assert seen_in(tmp_path / "a.jsonl", [row], tokenizer) == [expected]


def test_without_a_template_the_system_prompt_comes_first(tmp_path):
    rows = [{"prompt": "Hi", "system": "Be brief"}]
    assert seen_in(tmp_path / "a.jsonl", rows, make_tokenizer(None)) == ["<s>Be brief\n\nHi"]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (HI, HI),
        (BRIEF_HI, BRIEF_HI),
        ([user(HI)], HI),
        (HI.removeprefix("<s>"), HI),
        (HI.strip(), HI),
        (HI.removesuffix("<turn>assistant\n"), HI),
        (HI + "<think>\n", HI + "<think>\n"),
        ("<turn> is a tag?", HI.replace("Hi", "<turn> is a tag?")),
    ],
)
def test_the_template_is_applied_once(tokenizer, prompt, expected):
    assert seen([example(prompt)], tokenizer) == [expected]


def test_a_real_template_is_applied_once(smol):
    tokenizer = AutoTokenizer.from_pretrained(smol)
    [templated] = seen([example("Hi")], tokenizer)
    assert templated.endswith("Hi<|im_end|>\n<|im_start|>assistant\n")
    assert seen([example(templated)], tokenizer) == [templated]


def test_templated_text_that_holds_the_answer_is_refused(tokenizer):
    with pytest.raises(DataError, match=r"line 2: .* ends with the assistant's turn"):
        seen([example(HI + "Hello<end>\n")], tokenizer)


def test_text_with_its_own_bos_gets_no_second():
    assert seen([example("<s>Hi"), example("Hi")], make_tokenizer(None)) == ["<s>Hi"] * 2


def test_a_templates_refusal_names_the_row():
    tokenizer = make_tokenizer("{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(DataError, match=r"a.csv, line 2: .* Roles must alternate"):
        seen([example()], tokenizer)


@pytest.mark.parametrize("form", ["%d %b %Y", "%A, %B %-d at %H:%M", "%Y-%m-%d 100%%d"])
def test_the_templates_clock_shows_the_given_moment(form):
    now = datetime(2020, 2, 3, 4, 5)
    clock = f"\n{{% if strftime_now is defined %}}{{{{ strftime_now('{form}') }}}}{{% endif %}}"
    shown = seen([example("Hi")], make_tokenizer(clock + TEMPLATE), now=now)
    assert shown == ["\n" + now.strftime(form) + HI]


def test_overlong_prompts_are_reported_and_every_epoch_deals_the_rest(tokenizer, caplog):
    examples = [example(text) for text in ("a", "b " * 99, "c", "d")]
    prompts = Prompts(examples, tokenizer, max_tokens=50)
    assert "1 of 4 prompts exceed data.max_prompt_tokens=50" in caplog.text
    dealt = [item.prompt for item, _ in prompts.deal(seed=0, position=0, count=6)]
    assert sorted(dealt[:3]) == sorted(dealt[3:]) == ["a", "c", "d"]
    assert [item.prompt for item, _ in prompts.deal(0, position=2, count=3)] == dealt[2:5]


def test_repeats_of_a_held_out_prompt_leave_training_with_it():
    examples = [example(text) for text in "abcabcabc"]
    training, [held_out] = split_holdout(examples, holdout=1)
    assert len(training) == 6
    assert held_out.prompt not in {item.prompt for item in training}
    with pytest.raises(SettingError, match="leaves none of the 3 prompts"):
        split_holdout(examples, holdout=3)


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
@pytest.mark.parametrize("ending", ["", "<end>", "<end><pad><pad>", "<pad>"])
def test_a_reward_sees_all_but_the_stop_token_and_padding(tokenizer, container, ending):
    text = "<think>1 , 2</think> 3 ."
    tokens = container(tokenizer(text + ending, add_special_tokens=False).input_ids)
    assert decode_response(tokenizer, tokens, stop=(tokenizer.eos_token_id,)) == text
