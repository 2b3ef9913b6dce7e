"""A small model of any transformers type, and its comparison with the unpadded forward pass."""

import dataclasses
import re
from functools import partial

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

from rlpack.integrations.transformers import log_probs
from tests import reference as ref

VOCAB = 128
LAYERS = 4
LONG = 4096  # a threshold that no sample reaches
SHORT = 24  # one that most samples pass
MAX_PARAMETERS = 30e6

# The first pattern that matches a setting's whole name gives its value, if it has one by default.
SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?|\w+_vocab|ngram_vocab_size_base": VOCAB,
    r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|num_blocks": LAYERS,
    r"depth|n_(in|out)put_layers|n_recurrent_layers|num_layers_per_stack|num_kv_shared_layers": 2,
    r"hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_dim|word_embed_proj_dim": 64,
    r"out_hidden_size|lru_width|(\w+_)?embedding_size|ple_embed_dim": 64,
    r"(\w+_)?intermediate_size(_mlp)?|(\w+_)?ffn_(dim|hidden_size)|d_inner|dff|dim_ff": 48,
    r"(swa_)?num_key_value_heads|num_kv_heads|num_query_groups|kv_n_heads": 2,
    r"(\w+_)?attention_heads|n_heads?|num_heads|index(er)?_n(um)?_heads": 4,
    r"linear_num_(\w+_)?heads": 4,
    r"mamba_(n|num)_heads": 8,
    r"qk_(rope|nope)_head_dim|rotary_dim|mamba_d_state|(ssm_)?state_size": 8,
    r"(\w+_)?head_dim|d_head|dim_head|kv_channels|mamba_d_head|\w+_rank|hc_lowrank": 16,
    r"hidden_size_per_layer_input|router_hidden_size": 16,
    r"mamba_d_ssm": 128,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|split_ngram_parts": 2,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers|num_expert_groups?": 1,
    r"(pad|bos|eos|cls|sep|decoder_start)_token_id": 0,
    r"\w*(dropout|pdrop|layerdrop|jitter)\w*": 0.0,
}
# Settings past which a model treats a position differently.
THRESHOLDS = re.compile(
    r"sliding_window(_size)?|attention_chunk_size|local_attention|(attention_|keep_)?window_size"
    r"|floor_scale|log_scaling_n_floor|index_topk|original_max_position_embeddings"
)

EXPERTS = dict(num_experts_per_tok=2, n_routed_experts=4, n_shared_experts=1)
INDEXER = dict(
    indexer_compress_ratio=4,
    indexer_kv_heads=1,
    indexer_n_heads=4,
    indexer_budget=16,
    indexer_head_dim=16,
)
ROPE = dict(rope_type="default", rope_theta=1e4)
HYBRID = ["linear_attention", "hybrid"] * 2
# What the patterns cannot know.
OVERRIDES = {
    "cohere_compass_text": dict(
        rope_parameters={"full_attention": ROPE | {"mrope_section": [2, 2, 4]}}
    ),
    "dbrx": dict(attn_config=dict(rope_theta=1e4, kv_n_heads=2, clip_qkv=8.0)),
    "deepseek_v2": EXPERTS,
    "dory": dict(num_hidden_layers=6),
    "dots1": EXPERTS,
    "dots3_note_audio_encoder": dict(adapter_input_size=64, adapter_out_dim=64),
    "dots3_note_text": dict(per_layer_config={}, head_dim=16, swa_head_dim=16),
    "dots3_note_vision_encoder": dict(
        mlp_layer_types=["dense"] * LAYERS, adapter_in_dim=64, adapter_out_dim=64
    ),
    "gpt_neo": dict(attention_types=[[["global", "local"], 2]]),
    "hunyuan_v1_dense": dict(head_dim=16),
    "hunyuan_v1_moe": dict(head_dim=16),
    "kolibri1_1": dict(index_num_heads=2),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "longcat_flash": dict(head_dim=8),
    "mamba2": dict(num_heads=8),
    "ministral": dict(head_dim=16),
    "nemotron": dict(num_key_value_heads=2),
    "qwen4_exp_text": INDEXER,
    "reformer": dict(is_decoder=True, axial_pos_embds_dim=[32, 32]),
    "zamba": dict(layers_block_type=HYBRID),
    "zamba2": dict(layers_block_type=HYBRID),
    "zaya": dict(num_experts_per_tok=1),
}

TREE = ref.random_tree(1, count=4, vocab=VOCAB - 8, step=12)
BATCH = ref.batch([[*range(5, 45), *(token + 5 for token in tail)] for tail in TREE] + [[7, 9, 8]])


def small_settings(config, threshold):
    """The settings that shrink a config, and each config in it."""
    settings = {}
    for field in dataclasses.fields(config):
        name = field.name
        value = vars(config).get(name)
        if isinstance(value, PreTrainedConfig):
            inner = small_settings(value, threshold) | OVERRIDES.get(value.model_type, {})
            settings[name] = type(value)(**inner)
        elif THRESHOLDS.fullmatch(name) and (value or threshold == SHORT):
            settings[name] = threshold
        elif name == "use_sliding_window" and threshold == SHORT:
            settings[name] = True
        elif name == "max_window_layers":
            settings[name] = LAYERS // 2
        elif type(value) in (int, float) or (value and name.endswith("intermediate_size")):
            sizes = [size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)]
            if sizes and (value or not sizes[0]):
                settings[name] = float(sizes[0]) if type(value) is float else int(sizes[0])
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = settings.get("num_attention_heads")
        settings.pop("head_dim", None)
    return settings


def small_config(model_type, threshold=LONG, **changes):
    config_class = CONFIG_MAPPING[model_type]
    settings = small_settings(config_class(), threshold)
    return config_class(**settings | OVERRIDES.get(model_type, {}) | changes)


def small_model(model_type, threshold=LONG, auto_class=AutoModelForCausalLM, **changes):
    """A seeded model with weights so large that every feature shows in its log-probs."""
    config = small_config(model_type, threshold, **changes)
    with torch.device("meta"):
        size = auto_class.from_config(config).num_parameters()
    assert size < MAX_PARAMETERS, f"{model_type} still has {size:,} parameters"
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32)
    enlarge(model.parameters())
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # by default most heads forget all within a few tokens
            tensor -= 4
    return model.eval()


def enlarge(parameters):
    with torch.no_grad():
        for parameter in parameters:
            parameter += 0.1 * torch.randn_like(parameter)


def scores_and_gradient(model, score, batch):
    """[2, B, S] log-probs and entropy, and the gradient of a loss on them as one vector."""
    model.zero_grad()
    scores = torch.stack(tuple(score(model, *batch)))
    loss = ref.token_loss(*scores, ref.advantages(batch[0])) * batch[2]
    loss.sum().backward()
    gradients = [
        torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for parameter in model.parameters()
    ]
    return scores.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def assert_exact(model, batch=BATCH, **options):
    scores, gradient = scores_and_gradient(model, partial(log_probs, **options), batch)
    expected_scores, expected_gradient = scores_and_gradient(model, ref.log_probs, batch)
    assert (scores - expected_scores).abs().max() < 5e-4
    assert expected_gradient.norm() > 0
    assert ref.relative(gradient, expected_gradient) < 5e-4
