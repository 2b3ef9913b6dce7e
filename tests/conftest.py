import os

import pytest
import torch

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# huggingface_hub 2 hands this to epoll, which overflows past 24 days.
DAY_SECONDS = 86400
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > DAY_SECONDS:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(DAY_SECONDS)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # the other cores run other tests
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def smol():
    from rlpack.models.hub import model_folder

    try:
        return model_folder(SMOL)
    except ValueError as error:
        pytest.skip(f"{SMOL} cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """folders(family, **config) is a saved random model."""
    from tests import reference

    made = {}

    def folder(family="llama", **changes):
        if (key := (family, str(changes))) not in made:
            made[key] = reference.save_model(tmp_path_factory.mktemp(family), family, **changes)
        return made[key]

    return folder


@pytest.fixture(scope="session")
def chat_models(tmp_path_factory):
    """chat_models(family, **config) is a saved random model with a tokenizer for digits."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    from tests import reference

    def folder(family="llama", **changes):
        path = tmp_path_factory.mktemp(family)
        tokens = [*"0123456789", "<end>", *(f"<{number}>" for number in range(117))]
        ids = {token: number for number, token in enumerate(tokens)}
        digits = Tokenizer(models.BPE(ids, merges=[]))
        digits.decoder = decoders.Fuse()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=digits, eos_token="<end>")
        tokenizer.pad_token = tokenizer.eos_token
        tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
        tokenizer.save_pretrained(path)
        sizes = dict(vocab_size=len(tokens), eos_token_id=ids["<end>"], num_hidden_layers=2)
        return reference.save_model(path, family, **sizes | changes)

    return folder


@pytest.fixture(scope="session")
def chat_model(chat_models):
    return chat_models()
