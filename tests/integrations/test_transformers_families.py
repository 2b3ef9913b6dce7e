"""The families that people train, each with its special features on and reached."""

import copy

import pytest
import torch
from transformers import AutoModelForImageTextToText

from rlpack.integrations.transformers import backward
from tests import reference as ref
from tests.integrations.small_models import BATCH, SHORT, scores_and_gradient, small_model

FAMILIES = {
    "qwen3_5_text": {},
    "qwen3_5_moe_text": {},
    "qwen3_next": {},
    "gpt_oss": {},
    "gemma2": dict(attn_logit_softcapping=1.0, final_logit_softcapping=2.0),
    "gemma3_text": {},
    "gemma4_text": dict(final_logit_softcapping=2.0),
    "deepseek_v3": {},
    "glm4_moe_lite": {},
    "mistral": {},
    "olmo3": {},
    "llama4_text": dict(no_rope_layers=[1, 0, 1, 0]),
    "granite": dict(logits_scaling=3.0),
    "granitemoehybrid": dict(layer_types=["linear_attention", "full_attention"] * 2),
    "cohere2": {},
    "nemotron_h": {},
    "lfm2": dict(full_attn_idxs=[1, 3]),
    "phi": {},
}
VISION_LANGUAGE = ["qwen3_5", "gemma3"]


def errors(model, budget):
    """Of log-probs and of the gradient, against unpadded samples in double precision."""
    precise = copy.deepcopy(model).double()
    precise.set_experts_implementation("eager")
    scores, gradient = scores_and_gradient(precise, ref.log_probs, BATCH)

    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    fields = {"advantage": ref.advantages(BATCH[0])}
    out = backward(model, *BATCH, ref.token_loss, fields, max_tokens=budget)
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    actual = torch.cat([part.flatten() for part in parts])
    return ref.relative(out.log_probs, scores[0]), ref.relative(actual, gradient)


@pytest.mark.parametrize("budget", [18, 4096])
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_is_exact_under_checkpointing(model_type, budget):
    model = small_model(model_type, SHORT, **FAMILIES[model_type])
    # Gemma 4 does not scale its scores. In fp32 its own gradient is 2e-5 off.
    assert max(errors(model, budget)) < (5e-5 if model_type == "gemma4_text" else 1e-5)


@pytest.mark.parametrize("model_type", VISION_LANGUAGE)
def test_text_on_a_vision_language_model(model_type):
    model = small_model(model_type, SHORT, AutoModelForImageTextToText)
    assert max(errors(model, budget=32)) < 1e-5
