"""`actor_forward` shares prefixes on a caller's model with Megatron's own special layers."""

import pytest
import torch
import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from rlpack import Parallel, actor_forward, preprocess_thd
from rlpack.actor import parallel
from rlpack.actor.norm import RMSNorm
from rlpack.packing.cost import ALWAYS_SHARE
from tests import reference as ref
from tests.actor.test_forward import IDS, MASK, RESPONSE, stock_log_probs, stock_model

SHAPE = dict(
    num_layers=2,
    hidden_size=64,
    num_attention_heads=4,
    init_method_std=0.1,
    hidden_dropout=0.0,
    attention_dropout=0.0,
    use_cpu_initialization=True,
    add_bias_linear=False,
    activation_func=F.silu,
)
SHARED = preprocess_thd(IDS, MASK, share_prefix=ALWAYS_SHARE)


@pytest.fixture(autouse=True)
def on_one_rank():
    parallel.join(Parallel())
    torch.manual_seed(0)
    with parallel.cuda_calls(), torch.compiler.set_stance("force_eager"):
        yield


def assert_shares_exactly(model):
    def results(scores):
        loss = ref.token_loss(*scores, ref.advantages(IDS)).sum()
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        return scores.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    expected = results(stock_log_probs(model))
    actual = results(torch.stack(actor_forward(model, SHARED, RESPONSE)))
    assert max(map(ref.relative, actual, expected)) < 1e-5
    assert torch.equal(stock_log_probs(model), expected[0])


def test_yarn():
    config = TransformerConfig(**SHAPE)
    vars(config).update(
        yarn_rotary_scaling_factor=8.0,
        yarn_original_max_position_embeddings=32,
        yarn_beta_fast=32.0,
        yarn_beta_slow=1.0,
        yarn_mscale=1.0,
        yarn_mscale_all_dim=0.0,
        yarn_correction_range_round_to_int=True,
    )
    spec = get_gpt_layer_local_spec()
    assert_shares_exactly(GPTModel(config, spec, ref.VOCAB, 256, position_embedding_type="yarn"))


class PlainCore(torch.nn.Module):
    """Megatron's own plain attention does not take latent attention's widths."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        heads = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        out = F.scaled_dot_product_attention(*heads, is_causal=True, scale=self.scale)
        return out.permute(2, 0, 1, 3).flatten(2)


@pytest.mark.parametrize("rope_type", ["rope", "yarn"])
def test_latent_attention(rope_type, monkeypatch):
    # Without Transformer Engine, 0.16 gets the first wrong and 0.21 the second.
    monkeypatch.setattr(multi_latent_attention, "HAVE_TE", False)
    monkeypatch.setattr(multi_latent_attention, "QuantizedTensor", (), raising=False)
    widths = dict(q_lora_rank=32, kv_lora_rank=16, qk_head_dim=16, qk_pos_emb_head_dim=8)
    yarn = dict(original_max_position_embeddings=32, mscale_all_dim=0.5)
    config = MLATransformerConfig(**SHAPE, **widths, **yarn, v_head_dim=12, rope_type=rope_type)
    spec = get_gpt_layer_local_spec(multi_latent_attention=True)
    core = type("TEDotProductAttention", (PlainCore,), {})
    spec.submodules.self_attention.submodules.core_attention = core
    assert_shares_exactly(GPTModel(config, spec, ref.VOCAB, 256, position_embedding_type="rope"))


def test_the_gated_delta_net(monkeypatch):
    from megatron.core.ssm import gated_delta_net

    from rlpack.actor.compat import cpu

    # It asks for flash-linear-attention even where it then runs its own torch code.
    file = getattr(gated_delta_net, "common", gated_delta_net)
    monkeypatch.setattr(file, "HAVE_FLA", True)
    monkeypatch.setattr(file, "l2norm", lambda x: F.normalize(x, dim=-1, eps=1e-3), raising=False)
    monkeypatch.setattr(file, "torch", cpu._torch_for_megatron())
    heads = dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_conv_kernel_dim=4)
    config = TransformerConfig(**SHAPE, **heads, linear_key_head_dim=32, linear_value_head_dim=8)
    config.deterministic_mode = True
    config.gdn_kernel_backend = "torch"
    spec = get_gpt_layer_local_spec()
    parts = gated_delta_net.GatedDeltaNetSubmodules(
        in_proj=ColumnParallelLinear, out_norm=RMSNorm, out_proj=RowParallelLinear
    )
    spec.submodules.self_attention = ModuleSpec(gated_delta_net.GatedDeltaNet, submodules=parts)
    model = GPTModel(config, spec, ref.VOCAB, 256, position_embedding_type="rope")
    for layer in model.decoder.layers:
        layer.self_attention.A_log.data = torch.linspace(-5, 0, 4)
        layer.self_attention.conv1d.weight.data *= 4  # so that no norm's epsilon matters
    assert_shares_exactly(model)


@pytest.mark.parametrize(
    "settings",
    [
        dict(moe_aux_loss_coeff=10.0),
        dict(moe_aux_loss_coeff=10.0, moe_router_load_balancing_type="seq_aux_loss"),
        dict(moe_z_loss_coeff=10.0, calculate_per_token_loss=True),
        dict(moe_router_enable_expert_bias=True, moe_router_score_function="sigmoid"),
    ],
    ids=lambda settings: ", ".join(settings),
)
def test_router_statistics_count_a_shared_token_for_each_sample(settings):
    def results(packed):
        model = stock_model(num_moe_experts=4, **settings)
        (0 * actor_forward(model, packed, RESPONSE).log_probs).sum().backward()
        router = model.decoder.layers[1].mlp.router
        return (
            router.local_tokens_per_expert.float()
            if router.enable_expert_bias
            else router.weight.grad
        )

    expected = results(preprocess_thd(IDS, MASK))
    assert expected.norm() > 0
    assert ref.relative(results(SHARED), expected) < 1e-5
