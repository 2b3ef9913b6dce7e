"""`actor_forward` on what Megatron puts around and inside a model on GPUs."""

import pytest
import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import nn

from rlpack import Parallel, Spec, actor_forward, preprocess_thd
from rlpack.actor import parallel
from tests import reference as ref

IDS, MASK, RESPONSE = ref.batch(ref.random_tree(1))


def stock_model(tied=False):
    parallel.join(Parallel())
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=32,
        num_attention_heads=2,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
    )
    return GPTModel(
        config,
        get_gpt_layer_local_spec(),
        vocab_size=ref.VOCAB,
        max_sequence_length=256,
        position_embedding_type="rope",
        share_embeddings_and_output_weights=tied,
    )


def backward(model, with_loss_fn):
    packed = preprocess_thd(IDS, MASK, Spec(recipe="none"))
    if with_loss_fn:
        out = actor_forward(model, packed, RESPONSE, loss_fn=lambda log_probs, entropy: log_probs)
        out.loss.backward()
    else:
        actor_forward(model, packed, RESPONSE).log_probs.sum().backward()
    return [parameter.grad for parameter in model.parameters()]


class HookedAtTheRoot(nn.Module):
    """Learns of a backward pass as Megatron-FSDP does: from the gradient of the model's output.

    Megatron-FSDP then lists the parameters whose gradients are still to be reduced, and queues the
    reduction of those that are left at the end. So the hook must run, and before any of them.
    """

    def __init__(self, module):
        super().__init__()
        self.module = module
        self.events = []
        module.register_forward_hook(self.watch_output)
        for parameter in module.parameters():
            parameter.register_post_accumulate_grad_hook(lambda _: self.events.append("gradient"))

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    def watch_output(self, module, inputs, output):
        # It looks no deeper than a tensor, or a tuple or list of tensors.
        if isinstance(output, torch.Tensor):
            output = output.view_as(output)
            watched = [output]
        else:
            watched = [x for x in output if isinstance(x, torch.Tensor)]
        torch.autograd.graph.register_multi_grad_hook(watched, self.begin, mode="any")
        return output

    def begin(self, gradients):
        self.events.append("begin")
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: self.events.append("end"))


@pytest.mark.parametrize("with_loss_fn", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_the_roots_backward_hooks_surround_every_gradient(tied, with_loss_fn):
    wrapped = HookedAtTheRoot(stock_model(tied))
    gradients = backward(wrapped, with_loss_fn)

    assert wrapped.events == ["begin", *["gradient"] * len(gradients), "end"]
    torch.testing.assert_close(gradients, backward(stock_model(tied), with_loss_fn))


@pytest.mark.parametrize("with_loss_fn", [False, True])
def test_the_head_reads_its_weight_after_a_hook_has_gathered_it(with_loss_fn):
    model = stock_model()
    weight = model.output_layer.weight
    gathered = weight.data
    weight.data = torch.full_like(gathered, torch.nan)

    def gather(module, inputs):
        weight.data = gathered

    model.output_layer.register_forward_pre_hook(gather)
    torch.testing.assert_close(backward(model, with_loss_fn), backward(stock_model(), with_loss_fn))


class LinearCrossEntropyModule(ColumnParallelLinear):
    """Like Megatron's layer of this name: a plain matrix, unless it is asked for the loss."""

    __module__ = "megatron.core.transformer.linear_cross_entropy"

    def forward(self, input_, weight=None, runtime_gather_output=None, **loss_options):
        raise AssertionError("the whole logits were computed")


def test_an_output_layer_that_can_fuse_its_loss_keeps_the_fast_head():
    model = stock_model()
    model.output_layer.__class__ = LinearCrossEntropyModule
    torch.testing.assert_close(backward(model, False), backward(stock_model(), False))
