"""Packed, prefix-shared log-probs for a Hugging Face causal LM, with no Megatron."""

from rlpack.integrations.transformers.checking import check
from rlpack.integrations.transformers.scoring import log_probs
from rlpack.integrations.transformers.training import backward

__all__ = ["backward", "check", "log_probs"]
