"""Settings for prompts, rewards and servers, as far as they go before any worker starts."""

import json
import sys
from unittest import mock

import pytest

from rlpack.errors import SettingError
from rlpack.trainer import config, saved_rollouts
from rlpack.trainer.claim import claim_folder
from rlpack.trainer.identity import Identity
from rlpack.trainer.report import Report
from rlpack.trainer.setup import Setup

TEMPLATE = (
    "{{ tools[0].name if tools }}{% for message in messages %}{{ message.content }}{% endfor %}"
    "{{ 9 if enable_thinking is false }}"
)


def test_the_system_prompt_tools_and_template_arguments_reach_the_prompt(chat_models, tmp_path):
    model = chat_models()
    (model / "chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "a.csv").write_text("prompt,answer,system\n33,1,\n44,1,5\n")
    (tmp_path / "tools.json").write_text(json.dumps([{"name": "1"}]))
    plain = [f"model.name={model}", f"data.path={tmp_path}/a.csv"]
    each = [
        "data.system_prompt=2",
        f"data.tools={tmp_path}/tools.json",
        "data.template_args.enable_thinking=false",
    ]

    setup = Setup(config.load(plain + each), tmp_path)
    assert [ids.tolist() for _, ids in setup.prompts.items] == [[1, 2, 3, 3, 9], [1, 5, 4, 4, 9]]
    for setting in each:
        without = Setup(
            config.load(plain + [other for other in each if other != setting]), tmp_path
        )
        assert Identity.of(setup).changed_inputs(Identity.of(without)) == ["the data"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algorithm=dapo rollout.group=1", "rollout.group of 2"),
        ("reward.function=exact reward.functions=[math]", "not both"),
        ("reward.functions=[exact,math] reward.weights=[1]", "one number for each"),
        ("reward.functions=[exact,exact]", "two rewards are named exact"),
        ("rollout.environment=json:JSONDecoder", "no subclass of rlpack.Environment"),
        ("rollout.environment=rlpack.trainer.tiny:Lookup", "chat template"),
        ("rollout.servers=['http://a']", "need rollout.engine=sglang"),
        ("rollout.engine=sglang rollout.servers=['http://a']", "RLPACK_SGLANG_KEY"),
        ("rollout.engine=sglang rollout.servers=['file:///a']", "no http or https URL"),
        ("rollout.engine=sglang rollout.top_p=0.9", "set rollout.top_k too"),
        ("rollout.engine=sglang", "needs SGLang here"),
        ("trainer.wandb_project=mine", "needs the wandb package"),
    ],
)
def test_a_mistake_is_refused_before_any_worker_starts(settings, message, tmp_path):
    with pytest.raises(SettingError, match=message):
        Setup(config.load(settings.split()), tmp_path)


def test_weights_and_biases_is_opt_in_and_continues_one_run(tmp_path, monkeypatch):
    wandb = mock.Mock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    settings = config.load([f"trainer.output_dir={tmp_path}/run"])
    with claim_folder(Setup(settings, tmp_path)) as folder:
        Report(folder.path, 0, settings).close()
        wandb.init.assert_not_called()
        settings.trainer.wandb_project = "mine"
        for done in 0, 3:
            Report(folder.path, done, settings).close()
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first["id"] == second["id"] and first["project"] == "mine"


def test_what_a_model_wrote_cannot_command_a_terminal():
    turn = {"role": "assistant", "content": "a\x1b[2J\r# b\u2028<img>\né"}
    record = {"reward": 1, "truncated": False, "prompt": "q", "turns": [turn]}
    lines = saved_rollouts.best_and_worst([record]).splitlines()
    assert lines[2:4] == [r"  assistant: a\x1b[2J\r# b\u2028<img>", "  é"]
