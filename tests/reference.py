"""Batches, small models, and the unpacked transformers reference that the tests compare against."""

import random
from unittest import mock

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    CompressedTensorsConfig,
)

VOCAB = 101  # odd, so that tensor parallelism pads it
EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=32)
DELTA_NET = dict(
    layer_types=["linear_attention", "full_attention"] * 2,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=8,
    head_dim=32,
    rope_parameters=dict(
        rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25, mrope_section=[2, 1, 1]
    ),
)
LATENT = dict(
    num_key_value_heads=4,
    q_lora_rank=32,
    kv_lora_rank=16,
    qk_nope_head_dim=16,
    qk_rope_head_dim=8,
    v_head_dim=12,
    head_dim=8,
)
GROUPED_EXPERTS = dict(
    n_routed_experts=12, num_experts_per_tok=4, n_group=4, topk_group=2, first_k_dense_replace=1
)
VISION = dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=64)
FAMILY_SIZES = {
    "gpt_oss": dict(num_local_experts=4, num_experts_per_tok=2, sliding_window=20),
    "qwen3_moe": EXPERTS | dict(num_experts=4, norm_topk_prob=True),
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET
    | EXPERTS
    | dict(num_experts=4, shared_expert_intermediate_size=48),
    "deepseek_v3": LATENT | EXPERTS | GROUPED_EXPERTS,
}


def save_model(folder, family="llama", seed=0, **changes):
    sizes = dict(
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=4,
        num_attention_heads=4,
        head_dim=16,
    )
    sizes |= dict(
        num_key_value_heads=2, vocab_size=VOCAB, initializer_range=0.1, max_position_embeddings=256
    )
    is_multimodal = f"{family}_text" in FAMILY_SIZES
    sizes |= FAMILY_SIZES.get(f"{family}_text" if is_multimodal else family, {}) | changes
    if "layer_types" in sizes:
        sizes["layer_types"] = sizes["layer_types"][: sizes["num_hidden_layers"]]
    torch.manual_seed(seed)
    if is_multimodal:
        config = AutoConfig.for_model(family, text_config=sizes, vision_config=VISION)
        config.tie_word_embeddings = config.text_config.tie_word_embeddings
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms and biases, whose defaults would hide a mix-up
            parameter.data += 0.1 * torch.randn_like(parameter)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # by default most heads forget all within a few tokens
            tensor.copy_(torch.linspace(-5, 0, len(tensor)))
        if name.endswith("e_score_correction_bias"):
            tensor.normal_(std=0.1)
    model.save_pretrained(folder)
    return folder


def random_tree(seed, count=9, vocab=VOCAB, step=24):
    """Shuffled samples that extend, repeat and cut each other short."""
    rng = random.Random(seed)
    samples = [[]]
    while len(samples) <= count:
        parent = rng.choice(samples)
        keep = rng.choice([len(parent), rng.randint(0, len(parent))])
        samples.append(
            parent[:keep]
            + [rng.randrange(vocab) for _ in range(rng.choice([0, 1, step, step + 7]))]
        )
    rng.shuffle(samples)
    return samples


def batch(samples, seed=0):
    """input_ids, attention_mask padded on both sides, and a response_mask with gaps."""
    rng = random.Random(seed)
    ids = torch.zeros(len(samples), max(map(len, samples)) + 3, dtype=torch.long)
    mask = torch.zeros_like(ids)
    for row, sample in enumerate(samples):
        left = rng.randint(0, 3)
        ids[row, left : left + len(sample)] = torch.tensor(sample, dtype=torch.long)
        mask[row, left : left + len(sample)] = 1
    keep = torch.rand(ids.shape, generator=torch.Generator().manual_seed(seed)) < 0.7
    return ids, mask, mask * keep * (mask.cumsum(1) > 1)


def advantages(ids):
    return torch.randn(ids.shape, generator=torch.Generator().manual_seed(1))


def token_loss(log_probs, entropy, advantage):
    return advantage * (log_probs / 4).exp() + 0.1 * entropy


def log_probs(model, ids, mask, response, temperature=1.0):
    """[2, B, S] from one unpadded forward pass a sample."""
    out = torch.zeros(2, *ids.shape)
    for row in range(len(ids)):
        at = mask[row].nonzero()[:, 0]
        if len(at) > 1:
            every = (model(ids[row, at][None]).logits[0, :-1].double() / temperature).log_softmax(
                -1
            )
            out[0, row, at[1:]] = every.gather(1, ids[row, at[1:], None])[:, 0].float()
            out[1, row, at[1:]] = -(every.exp() * every).sum(-1).float()
    return out * response


def gradients(model):
    """Under checkpoint names, in which each expert has tensors of its own."""
    found = {}
    for name, parameter in model.named_parameters():
        if ".experts." not in name:
            found[name] = parameter.grad
            continue
        prefix, kind = name.rsplit(".", 1)
        kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, gradient in enumerate(parameter.grad):
            for kind, part in zip(kinds, gradient.chunk(len(kinds)), strict=True):
                found[f"{prefix}.{expert}.{kind}.weight"] = part
    return found


def update(folder, ids, mask, response, temperature=1.0):
    """The loss, [2, B, S] log-probs and entropy, and the gradients of `token_loss`."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    out = log_probs(model, ids, mask, response, temperature)
    loss = (token_loss(*out, advantages(ids)) * response).sum()
    loss.backward()
    return loss.detach(), out.detach(), gradients(model)


def relative(actual, expected):
    return float(
        (actual.detach().cpu().float() - expected).norm() / expected.norm().clamp(min=1e-20)
    )


def assert_same_gradients(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert relative(actual[name], expected[name]) < tolerance, (
            name,
            relative(actual[name], expected[name]),
        )


def router_loss(folder, ids, mask):
    """[layers, experts] counts over all real tokens, and the load-balancing loss's gradients."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    samples = [row[keep > 0][None] for row, keep in zip(ids, mask, strict=True) if keep.any()]
    outputs = [model.model(sample, output_router_logits=True).router_logits for sample in samples]
    probs = torch.cat([torch.stack(logits) for logits in outputs], 1).softmax(-1)
    counts = torch.nn.functional.one_hot(probs.topk(2).indices, probs.shape[-1]).sum((1, 2))
    loss = probs.shape[-1] * (counts / counts[0].sum() * probs.mean(1)).sum(1).mean()
    (loss + sum(0 * p.sum() for p in model.parameters())).backward()
    return counts, gradients(model)


def load_quantized(folder):
    """A saved model as transformers reads it, dequantised for a CPU."""
    from compressed_tensors.quantization import disable_quantization  # slow to import

    config = AutoConfig.from_pretrained(folder)
    if getattr(config, "quantization_config", {}).get("quant_method") != "compressed-tensors":
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).float()
    plain = CompressedTensorsConfig(run_compressed=False)
    # Beside an actor's process group, transformers 5.18 would have meta tensors broadcast.
    with mock.patch("compressed_tensors.distributed.utils._force_single_threaded", True):
        model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=plain).float()
    # That version would also round the activations, which it cannot do in partial blocks.
    return model.apply(disable_quantization)
