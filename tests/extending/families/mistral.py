"""Mistral. Without its sliding window, which is refused for every family, it is a Llama."""

from rlpack.models.family import Family

FAMILY = Family(model_type="mistral")
