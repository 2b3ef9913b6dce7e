"""Llama 2 and 3, and models that use their classes, such as SmolLM2."""

from rlpack.models.family import Family

FAMILY = Family(model_type="llama")
