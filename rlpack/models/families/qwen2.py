"""Qwen2 and Qwen2.5."""

from rlpack.models.family import Family

FAMILY = Family(model_type="qwen2", qkv_bias=True)
