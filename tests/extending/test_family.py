"""A model family is one new file."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from rlpack import Actor
from rlpack.errors import UnsupportedError
from rlpack.models import families
from tests import reference as ref

BATCH = ref.batch(ref.random_tree(1))


@pytest.fixture
def with_mistral(monkeypatch):
    """As if families/mistral.py lay in rlpack/models/families."""
    folder = Path(__file__).with_name("families")
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(folder)])


def test_without_the_file_mistral_is_refused(folders):
    with pytest.raises(UnsupportedError, match="model_type='mistral'"):
        Actor.from_pretrained(folders("mistral", sliding_window=None))


def test_with_it_mistral_loads_trains_and_exports(folders, with_mistral, tmp_path):
    folder = folders("mistral", sliding_window=None)
    _, expected, gradients = ref.update(folder, *BATCH)
    actor = Actor.from_pretrained(folder)
    out = actor.backward(*BATCH, ref.token_loss, {"advantage": ref.advantages(BATCH[0])})
    assert ref.relative(out.log_probs, expected[0]) < 1e-5
    ref.assert_same_gradients(actor.gradients(), gradients)
    actor.save_pretrained(tmp_path)
    assert torch.equal(
        ref.log_probs(AutoModelForCausalLM.from_pretrained(tmp_path), *BATCH), expected
    )


def test_its_window_is_still_refused(folders, with_mistral):
    with pytest.raises(UnsupportedError, match="sliding_window=16"):
        Actor.from_pretrained(folders("mistral", sliding_window=16))
