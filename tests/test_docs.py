"""The examples and the docs' Python code run, and the docs name every setting."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import rlpack
from examples import megatron_loop
from rlpack.trainer import config
from tests import reference as ref

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    ("name", "expected"), [("round_trip", "[0, 3, 5, 128]"), ("actor_update", "gradient norm")]
)
def test_examples(name, expected, smol, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, str(smol)])
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    assert expected in capsys.readouterr().out


def test_the_megatron_loop_gives_the_unpacked_gradient():
    model, batch = megatron_loop.stock_model(), megatron_loop.rollouts()
    assert len(megatron_loop.train_step(model, *batch)) > 1
    out = rlpack.actor_forward(model, rlpack.preprocess_bshd(*batch[:2]), batch[2])
    parameters = [
        p for name, p in model.named_parameters() if not name.endswith("qkv.bias")
    ]  # a key's bias does nothing
    expected = torch.autograd.grad(-(batch[3] * out.log_probs).sum(), parameters)
    assert max(ref.relative(p.grad, g) for p, g in zip(parameters, expected, strict=True)) < 1e-5


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_a_pages_code_runs(page, smol, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)), names)
    assert len(names) > 1


def test_the_docs_commands_compose_and_every_setting_is_listed():
    for page in PAGES:
        for command in re.findall(
            r"^(?:\.venv/bin/)?rlpack train (.*)$", page.read_text().replace("\\\n", ""), re.M
        ):
            config.load([word for word in command.split("#")[0].split() if "=" in word])
    listed = (ROOT / "docs/configuration.md").read_text()
    assert [key for key, _, _ in config.leaves(config.load()) if f"`{key}`" not in listed] == []


def test_the_api_reference_is_that_of_the_docstrings_and_names_all_that_is_exported():
    built = runpy.run_path(str(ROOT / "docs/build_api.py"))["page"]()
    assert built == (ROOT / "docs/api.md").read_text(), "run `make docs`"
    assert [name for name in rlpack.__all__ if f"`rlpack.{name}" not in built] == []
