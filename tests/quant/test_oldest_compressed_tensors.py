"""rlpack beside the compressed-tensors that verl's vLLM pins, which is the oldest it supports."""

import hashlib
import importlib
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from rlpack.quant import FORMATS, formats, quantize
from tests.gpu_on_cpu.process import ISOLATED, PEERS, first_on_path, second_python

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
PINS_OF_VLLM = ["compressed-tensors==0.17.0"]
"""Those of vLLM 0.24.0, which verl 0.9.1 asks for, on packages that rlpack needs too."""


def import_oldest():
    with first_on_path(ISOLATED):
        assert importlib.import_module("compressed_tensors").__version__ == "0.17.0"


@pytest.fixture(scope="module")
def with_oldest():
    with second_python(import_oldest) as call:
        yield call


def digest(format):
    """Of a weight whose rows run from zeros through tiny values to large ones."""
    torch.manual_seed(0)
    weight = torch.randn(200, 352) * torch.logspace(-12, 3, 200)[:, None]
    weight[0] = 0
    tensors = quantize(weight, format).tensors + quantize(torch.zeros(4, 32), format).tensors
    content = b"".join(x.view(torch.uint8).numpy().tobytes() for x in tensors)
    return hashlib.sha256(content).hexdigest()


def reads_as_own_scheme(format, text):
    own = formats.scheme(format)
    return type(own).model_validate_json(text).model_dump() == own.model_dump()


@pytest.mark.parametrize("format", FORMATS)
def test_it_gives_the_bytes_of_the_newest(with_oldest, format):
    assert with_oldest(digest, format) == digest(format)


@pytest.mark.parametrize("format", FORMATS)
def test_it_reads_the_scheme_that_the_newest_writes(with_oldest, format):
    """It refuses fields that it does not know, and a server would refuse the model with it."""
    assert with_oldest(reads_as_own_scheme, format, formats.scheme(format).model_dump_json())


def test_installing_rlpack_leaves_the_pins_of_verl_and_vllm():
    dependencies = tomllib.loads(PYPROJECT.read_text())["project"]["dependencies"]
    allowed = {ours.name: ours.specifier for ours in map(Requirement, dependencies)}
    (verl,) = metadata.distributions(name="verl", path=[str(PEERS)])

    pins = set()
    for theirs in map(Requirement, verl.requires + PINS_OF_VLLM):
        exact = [clause.version for clause in theirs.specifier if clause.operator == "=="]
        if theirs.name in allowed:
            pins.update((theirs.name, version) for version in exact)

    assert {"torch", "transformers", "compressed-tensors"} <= {name for name, _ in pins}
    assert [(name, version) for name, version in pins if version not in allowed[name]] == []
