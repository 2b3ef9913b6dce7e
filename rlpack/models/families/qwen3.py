"""The dense models of Qwen3."""

from rlpack.models.family import Family

FAMILY = Family(model_type="qwen3", qk_norm=True)
