"""rlpack in a Megatron loop of your own: plan, pack, and a forward_step for Megatron's schedule."""

from functools import partial

import torch
from megatron.core import parallel_state as mpu
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.transformer_config import TransformerConfig

import rlpack
from rlpack.actor.parallel import current_device, join


def forward_step(micro_batches, model, spec):
    ids, mask, response_mask, weights = next(micro_batches)
    packed = rlpack.preprocess_thd(
        ids, mask, spec, mpu.get_context_parallel_rank(), share_prefix=True
    )
    out = rlpack.actor_forward(
        model,
        packed,
        response_mask,
        loss_fn=lambda log_probs, entropy, w: -w * log_probs,
        fields={"w": weights},
    )
    # With calculate_per_token_loss, Megatron divides the summed gradient by the sum of these.
    count = response_mask.sum().int() * (mpu.get_context_parallel_rank() == 0)
    return getattr(out, "loss", out), lambda loss: (loss, count, {"loss": loss.detach()})


def train_step(model, ids, mask, response_mask, advantages):
    """Every rank is given the whole mini-batch, and takes its own part of the plan."""
    config = model.config
    tp, cp = config.tensor_model_parallel_size, config.context_parallel_size
    spec = rlpack.Spec(tp=tp, cp=cp, sequence_parallel=config.sequence_parallel)
    plan = rlpack.plan(
        rlpack.prefix_tree(ids, mask), spec, max_tokens=256, dp=mpu.get_data_parallel_world_size()
    )
    mine = plan.ranks[mpu.get_data_parallel_rank()]
    return get_forward_backward_func()(
        forward_step_func=partial(forward_step, spec=spec),
        data_iterator=(
            [x[samples] for x in (ids, mask, response_mask, advantages)] for samples in mine
        ),
        model=model,
        num_microbatches=len(mine),
        seq_length=1,  # unused, with variable_seq_lengths
        micro_batch_size=1,
    )


def stock_model():
    join(rlpack.Parallel())  # stands in for your own set-up of torch.distributed and Megatron
    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        calculate_per_token_loss=True,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
    )
    return GPTModel(
        config, get_gpt_layer_local_spec(), 1000, 512, position_embedding_type="rope"
    ).to(current_device())


def rollouts():
    """Four prompts of 60 tokens, each with four responses of 20."""
    ids = torch.cat(
        [torch.randint(1000, (4, 60)).repeat_interleave(4, 0), torch.randint(1000, (16, 20))], 1
    )
    response_mask = (torch.arange(80) >= 60).expand(16, 80)
    return [
        x.to(current_device())
        for x in (ids, torch.ones_like(ids), response_mask, torch.randn(16, 1) * response_mask)
    ]


if __name__ == "__main__":
    print(train_step(stock_model(), *rollouts()))
