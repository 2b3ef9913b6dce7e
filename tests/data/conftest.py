import pytest

from tests.data.files import make_tokenizer


@pytest.fixture
def tokenizer():
    return make_tokenizer()
