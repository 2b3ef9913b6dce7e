"""Every causal LM type and every PEFT method is exact, or is refused before its first batch."""

import dataclasses
import importlib.util
import textwrap
from collections import defaultdict
from pathlib import Path

import peft
import pytest
import torch
import transformers
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rlpack.errors import UnsupportedError
from rlpack.integrations.transformers import check, log_probs
from rlpack.models.sharing import Trait
from tests.integrations.small_models import BATCH, LONG, SHORT, assert_exact, enlarge, small_model

pytestmark = pytest.mark.slow

NO_SMALL_MODEL = {
    "gemma3n": "its vision tower needs timm; gemma3n_text is swept",
    "gemma4_assistant": "it only drafts from another model's cache",
    "gemma4_unified_assistant": "it only drafts from another model's cache",
    "musicgen": "its config describes more than the causal LM",
    "musicgen_melody": "its config describes more than the causal LM",
}
MODEL_TYPES = sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - set(NO_SMALL_MODEL))
FEWEST_EXACT_TYPES = 125
PAGE = Path(__file__).parents[2] / "docs/models.md"
PAGE_FORM = """# Models

Each causal LM type of transformers {version}, on
[the transformers path](integrations.md#transformers).
`make test-slow` writes this page. It builds a small model of each type with large weights and short
windows, and compares log-probs and gradients with the unpadded forward pass. A checkpoint's own
settings may change the verdict, which `check(model)` gives.

## Exact: {exact_count}

{exact}

## Refused: {refused_count}

| Because of | Types |
|---|---|
{refused}

The test has no small model for {untested}.
"""


def rope(rope_type, **settings):
    return {"rope_parameters": dict(rope_type=rope_type, rope_theta=1e4, **settings)}


STRETCHED = dict(factor=4.0, original_max_position_embeddings=SHORT)
LONGROPE = rope("longrope", short_factor=[1.0] * 8, long_factor=[4.0] * 8, **STRETCHED)
NO_ROPE = dict(no_rope_layers=[1, 0, 1, 0])
# Features that the default configs leave off: (type, settings, what the refusal names or None).
VARIANTS = [
    ("llama", rope("linear", factor=4.0), None),
    ("llama", rope("yarn", **STRETCHED), None),
    ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCHED), None),
    ("llama", rope("dynamic", factor=4.0) | dict(max_position_embeddings=SHORT), "dynamic"),
    ("llama", dict(is_causal=False), "not causal"),
    ("phi3", LONGROPE, "longrope"),
    ("phimoe", rope("yarn", short_mscale=1.0, long_mscale=2.0, **STRETCHED), "long_mscale"),
    ("ministral3", rope("yarn", llama_4_scaling_beta=0.5, **STRETCHED), None),
    ("llama4_text", NO_ROPE | dict(attn_temperature_tuning=False), None),
    ("llama4_text", NO_ROPE, None),
    ("gemma3_text", dict(use_bidirectional_attention=True), "not causal"),
    ("gemma4_text", dict(final_logit_softcapping=30.0), None),
    ("gpt2", dict(scale_attn_by_inverse_layer_idx=True), None),
    ("lfm2", dict(full_attn_idxs=[1, 3]), None),
    ("kolibri1_1", dict(num_hidden_layers=5, kv_source_layers=[*range(5)]), "indexed_attention"),
]

ADAPTER_SETTINGS = dict(target_modules=["q_proj", "v_proj"], num_virtual_tokens=4, total_step=10)
ADAPTER_OVERRIDES = {
    "ADAMSS": dict(r=8, num_subspaces=2),
    "ADAPTION_PROMPT": dict(target_modules="self_attn", adapter_len=4, adapter_layers=2),
    "C3A": dict(block_size=16),
    "ROAD": dict(group_size=16),
    "SHIRA": dict(r=4),
    "TRAINABLE_TOKENS": dict(target_modules=["embed_tokens"], token_indices=[6, 7, 30]),
    "VBLORA": dict(vector_length=16),
    "WAVEFT": dict(n_frequency=64),
    "XLORA": dict(hidden_size=64),
}
REFUSED_METHODS = {
    "ADAPTION_PROMPT",
    "CARTRIDGE",
    "CPT",
    "LILY",
    "MULTITASK_PROMPT_TUNING",
    "POLY",
    "PREFIX_TUNING",
    "PROMPT_TUNING",
    "P_TUNING",
    "SHADOW",
    "XLORA",
}
LORA_VARIANTS = [
    (dict(use_dora=True), None),
    (dict(use_rslora=True, lora_bias=True), None),
    (dict(init_lora_weights="mica"), None),
    (dict(kasa_config=peft.KasaConfig()), None),
    (dict(target_modules=["embed_tokens", "up_proj"]), None),
    (dict(layer_replication=[(0, 3), (1, 4)]), None),
    (dict(trainable_token_indices=[6, 7, 30]), None),
    (dict(alora_invocation_tokens=[20, 21]), "alora_invocation_tokens"),
    (dict(velora_config=peft.VeloraConfig()), "velora_config"),
    (dict(target_modules=["lm_head"]), "LM head"),
    (dict(modules_to_save=["lm_head"]), "LM head"),
]


def assert_trains_exactly(model):
    """As in a run: it is checked in eval mode, and then trains with gradient checkpointing."""
    check(model.eval())
    model.train()
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_exact(model)


def assert_verdict(model, refusal):
    if refusal is None:
        assert_trains_exactly(model)
        return
    with pytest.raises(UnsupportedError, match=refusal):
        check(model)


def adapted(model, config):
    model = peft.get_peft_model(model, config)
    enlarge(parameter for parameter in model.parameters() if parameter.requires_grad)
    return model


@pytest.mark.parametrize("threshold", [LONG, SHORT], ids=["within_windows", "past_windows"])
def test_every_type_is_exact_or_refused_by_name(threshold, subtests):
    exact = []
    refused = defaultdict(list)
    for model_type in MODEL_TYPES:
        with subtests.test(model_type):
            model = small_model(model_type, threshold)
            try:
                check(model)
            except UnsupportedError as refusal:
                assert type(model).__name__ in str(refusal)
                refused[reason_in(str(refusal))].append(model_type)
                continue
            assert_trains_exactly(model)
            exact.append(model_type)
    assert len(exact) >= FEWEST_EXACT_TYPES
    if threshold == SHORT:
        page = models_page(exact, refused)
        earlier = PAGE.read_text()
        PAGE.write_text(page)
        assert page == earlier, f"{PAGE} was out of date, and has been rewritten"


def reason_in(refusal):
    return next(trait.description for trait in Trait if f" with {trait.description} (" in refusal)


def models_page(exact, refused):
    def named(model_types):
        return ", ".join(f"`{model_type}`" for model_type in model_types)

    rows = [
        f"| {reason[0].upper()}{reason[1:]} | {named(refused[reason])} |"
        for reason in sorted(refused)
    ]
    return PAGE_FORM.format(
        version=transformers.__version__,
        exact_count=len(exact),
        exact=textwrap.fill(named(exact), 120, break_on_hyphens=False),
        refused_count=sum(map(len, refused.values())),
        refused="\n".join(rows),
        untested=named(NO_SMALL_MODEL),
    )


@pytest.mark.parametrize(("model_type", "settings", "refusal"), VARIANTS)
def test_optional_features_are_exact_or_refused_by_name(model_type, settings, refusal):
    assert_verdict(small_model(model_type, SHORT, **settings), refusal)


@pytest.mark.parametrize("method", sorted(kind.value for kind in PEFT_TYPE_TO_CONFIG_MAPPING))
def test_every_peft_method_is_exact_or_refused_by_name(method, tmp_path):
    if method == "ADAMSS" and not importlib.util.find_spec("sklearn"):
        pytest.skip("AdaMSS needs scikit-learn")
    config_class = PEFT_TYPE_TO_CONFIG_MAPPING[method]
    fields = {field.name for field in dataclasses.fields(config_class)}
    settings = {name: value for name, value in ADAPTER_SETTINGS.items() if name in fields}
    settings |= ADAPTER_OVERRIDES.get(method, {})
    if method == "XLORA":  # it mixes saved adapters
        adapted(small_model("llama"), peft.LoraConfig()).save_pretrained(tmp_path)
        settings["adapters"] = {"0": str(tmp_path), "1": str(tmp_path)}
    base = small_model("llama", use_cache=False)
    model = adapted(base, config_class(task_type="CAUSAL_LM", **settings))

    if method == "PVERA":  # in training it samples
        assert_exact(model.eval())
    else:
        assert_verdict(model, method if method in REFUSED_METHODS else None)


@pytest.mark.parametrize(("settings", "refusal"), LORA_VARIANTS)
def test_every_lora_variant_is_exact_or_refused_by_name(settings, refusal):
    config = peft.LoraConfig(task_type="CAUSAL_LM", **settings)
    assert_verdict(adapted(small_model("llama"), config), refusal)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "gemma3_text", "deepseek_v3"])
def test_a_deep_bf16_model_is_not_refused_for_its_rounding(model_type):
    model = small_model(model_type, num_hidden_layers=24).to(torch.bfloat16)
    assert log_probs(model, *BATCH).log_probs.isfinite().all()
