"""verl's own Megatron engine around a model that is already built, so that it needs no GPU."""

from types import SimpleNamespace
from unittest import mock

import torch
from tensordict import TensorDict
from verl.utils import tensordict_utils
from verl.workers.engine.megatron import transformer_impl as impl

from rlpack.actor.forward import unwrap
from rlpack.actor.parallel import current_device


def engine(model, layout="thd", critic=False):
    made = object.__new__(
        impl.MegatronEngineWithValueHead if critic else impl.MegatronEngineWithLMHead
    )
    made.module, made.tf_config, made.enable_routing_replay = [model], None, False
    made.engine_config = SimpleNamespace(
        context_parallel_size=unwrap(model).config.context_parallel_size,
        use_remove_padding=layout == "thd",
        dynamic_context_parallel=False,
        pad_bshd_to_minibatch_max=False,
        pad_to_length=False,
        use_fused_kernels=False,
        entropy_from_logits_with_chunking=False,
    )
    made.model_config = SimpleNamespace(
        hf_config=SimpleNamespace(architectures=["LlamaForCausalLM"]),
        tokenizer=SimpleNamespace(pad_token_id=0),
        mtp=SimpleNamespace(enable=False, enable_train=False),
    )
    return made


def run(made, ids, mask, response, advantage, max_tokens, temperature=1.0, **flags):
    """One forward and backward pass. In the jagged outputs, entry t is for token t + 1."""
    mask = mask.bool()

    def jagged(x, keep):
        return torch.nested.as_nested_tensor(
            list(x[keep].split(keep.sum(1).tolist())), layout=torch.jagged
        )

    fields = {
        "input_ids": jagged(ids, mask),
        "loss_mask": jagged(response, mask & (response.cumsum(1) > 0)),
        "wanted": jagged(response.roll(-1, 1), mask),
        "advantage": jagged(advantage.roll(-1, 1), mask),
    }
    data = TensorDict(fields, [len(ids)])
    settings = dict(
        max_token_len_per_gpu=max_tokens, temperature=temperature, calculate_entropy=True
    )
    tensordict_utils.assign_non_tensor(data, **settings | flags)

    def loss(model_output, data, dp_group):
        first, *entropy = (
            model_output[k].values()
            for k in ("values", "log_probs", "entropy")
            if k in model_output
        )
        return (
            (-data["advantage"].values() * first - 0.01 * sum(entropy)) * data["wanted"].values()
        ).sum(), {}

    device = current_device()
    with (
        mock.patch.object(impl, "get_device_id", lambda: device),
        mock.patch("verl.utils.seqlen_balancing.get_device_name", lambda: device.type),
    ):
        return made.forward_backward_batch(data, loss)["model_output"]
