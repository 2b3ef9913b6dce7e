"""actor_forward on a stock Megatron model, with Megatron's own RoPE and attention."""

import pytest
import torch
import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.transformer_config import TransformerConfig

from rlpack import Parallel, Spec, actor_forward, preprocess_bshd, preprocess_thd
from rlpack.actor import parallel
from rlpack.packing.cost import ALWAYS_SHARE
from tests import reference as ref

IDS, MASK, RESPONSE = ref.batch(ref.random_tree(1))


def stock_model(model_options=None, **changes):
    parallel.join(Parallel())
    torch.manual_seed(0)
    options = dict(
        num_layers=2, hidden_size=64, num_attention_heads=4, num_query_groups=2, init_method_std=0.1
    )
    options |= dict(
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        add_bias_linear=False,
    )
    config = TransformerConfig(
        activation_func=F.silu, moe_token_dispatcher_type="alltoall", **options | changes
    )
    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    return GPTModel(
        config, spec, ref.VOCAB, 256, **{"position_embedding_type": "rope"} | (model_options or {})
    )


def stock_log_probs(model):
    def call(ids):
        causal = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)[None, None]
        return type("Output", (), {"logits": model(ids, torch.arange(ids.shape[1])[None], causal)})

    return ref.log_probs(call, IDS, MASK, RESPONSE)


@pytest.mark.parametrize(
    ("model_options", "changes"),
    [
        ({}, {}),
        (
            {"rotary_percent": 0.5, "seq_len_interpolation_factor": 2.0},
            {"rotary_interleaved": True},
        ),
        (
            {
                "position_embedding_type": "learned_absolute",
                "share_embeddings_and_output_weights": True,
            },
            {},
        ),
    ],
)
def test_a_stock_model_is_converted_and_still_runs_by_itself(model_options, changes):
    model, advantage = stock_model(model_options, **changes), ref.advantages(IDS)
    keys, parameters, expected = (
        set(model.state_dict()),
        list(model.parameters()),
        stock_log_probs(model),
    )
    gradients = torch.autograd.grad(ref.token_loss(*expected, advantage).sum(), parameters)
    for packed in (
        preprocess_thd(IDS, MASK),
        preprocess_bshd(IDS, MASK),
        preprocess_thd(IDS, MASK, share_prefix=True),
    ):
        out = actor_forward(model, packed, RESPONSE)
        assert ref.relative(torch.stack(out), expected.detach()) < 1e-5
        fused = actor_forward(
            model, packed, RESPONSE, loss_fn=ref.token_loss, fields={"advantage": advantage}
        )
        for loss in ref.token_loss(*out, advantage).sum(), fused.loss:
            assert max(map(ref.relative, torch.autograd.grad(loss, parameters), gradients)) < 1e-5
    assert torch.equal(stock_log_probs(model), expected) and set(model.state_dict()) == keys


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_dropout": 0.1}, "hidden_dropout=0.1"),
        ({"attention_dropout": 0.1}, "attention_dropout=0.1"),
        ({"window_size": (8, 0)}, "window_size"),
        ({"num_moe_experts": 4, "moe_router_load_balancing_type": "sinkhorn"}, "sinkhorn"),
    ],
)
def test_a_model_that_cannot_share_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        actor_forward(stock_model(**changes), preprocess_thd(IDS, MASK, share_prefix=ALWAYS_SHARE))


def test_megatrons_router_is_told_of_padding():
    model, seen = stock_model(num_moe_experts=4), []
    router = model.decoder.layers[0].mlp.router
    router.register_forward_hook(
        lambda _, args, out: seen.append(int(out[1][~args[1].flatten()].sum()))
    )
    actor_forward(model, preprocess_thd(torch.arange(5)[None]))
    assert seen == [10]


def test_a_batch_packed_for_another_layout_is_refused():
    with pytest.raises(ValueError, match="cp_rank 0 of 2, but is 0 of 1"):
        actor_forward(stock_model(), preprocess_thd(IDS, MASK, Spec(cp=2)))


def test_expert_bias_counts_only_real_tokens():
    model = stock_model(
        num_moe_experts=4, moe_router_enable_expert_bias=True, moe_router_score_function="sigmoid"
    )
    actor_forward(model, preprocess_thd(torch.arange(5)[None]))
    assert model.decoder.layers[0].mlp.router.local_tokens_per_expert.sum() == 10
