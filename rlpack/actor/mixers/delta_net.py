"""The gated delta net of Qwen3.5: a short convolution, a recurrence, and a gated norm."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from rlpack.actor.attention import Context
from rlpack.actor.mixers.base import Matrix, Mixer
from rlpack.ops.layers import rms_norm


class Projections(NamedTuple):
    """[S, B, ...] each, for this rank's heads."""

    mixed: Tensor
    """Queries, keys and values, before the convolution."""
    beta: Tensor
    decay: Tensor


def recur(layer: Any, context: Context, inputs: Projections, taps: Tensor) -> Tensor:
    """[S, B, heads, value width], for rlpack's layer or for Megatron's.

    Args:
        layer: It has `A_log`, `dt_bias`, `key_head_dim`, `value_head_dim` and `conv1d`.
        context: The micro-batch.
        inputs: The projections of the layer's input.
        taps: [channels, 1, width]: the convolution's weight.
    """
    mixed, beta, decay = (x.transpose(0, 1).flatten(0, 1) for x in inputs)
    recurrence = context.recurrence
    bias = getattr(layer.conv1d, "bias", None)
    mixed = F.silu(recurrence.convolve((layer, "inputs"), mixed, taps[:, 0], bias))

    values = beta.shape[1] * layer.value_head_dim
    keys = (mixed.shape[1] - values) // 2
    query, key, value = mixed.split([keys, keys, values], dim=1)
    out = recurrence.gated_delta(
        (layer, "state"),
        query.unflatten(1, (-1, layer.key_head_dim)),
        key.unflatten(1, (-1, layer.key_head_dim)),
        value.unflatten(1, (-1, layer.value_head_dim)),
        log_decay=-layer.A_log.float().exp() * F.softplus(decay.float() + layer.dt_bias),
        beta=beta.sigmoid(),
    )
    return out.unflatten(0, context.packed.shape).transpose(0, 1)


class DeltaNet(Mixer):
    """A checkpoint stacks all queries, all keys and all values in one matrix.

    Each rank stores one stretch of that, as it does of every matrix, which is not its own heads'
    rows. So under tensor parallelism the ranks exchange these weights in each pass.
    """

    def build(self, source: Any) -> None:
        hidden = source.hidden_size
        dtype = self.config.params_dtype
        self.key_head_dim = source.linear_key_head_dim
        self.value_head_dim = source.linear_value_head_dim
        self.epsilon = source.rms_norm_eps
        keys = source.linear_num_key_heads * self.key_head_dim
        values = source.linear_num_value_heads * self.value_head_dim
        self.sections = [keys, keys, values]
        channels = sum(self.sections) // self.ranks
        heads = source.linear_num_value_heads // self.ranks

        self.in_proj_qkv = self.matrix(channels, hidden)
        self.in_proj_z = self.matrix(values // self.ranks, hidden)
        self.in_proj_b = self.matrix(heads, hidden, keeps_precision=True)
        self.in_proj_a = self.matrix(heads, hidden, keeps_precision=True)
        self.conv1d = Matrix((channels, 1, source.linear_conv_kernel_dim), dtype)
        self.A_log = nn.Parameter(torch.zeros(heads, dtype=dtype))
        self.dt_bias = nn.Parameter(torch.zeros(heads, dtype=dtype))
        self.norm = Matrix((self.value_head_dim,), dtype)
        self.out_proj = self.matrix(hidden, values // self.ranks)

    def mix(self, hidden: Tensor, params: Any) -> Tensor:
        hidden = self.for_own_heads(hidden)
        context = self.context(hidden, params)
        mixed = self.in_proj_qkv.product(hidden, self._own_heads(self.in_proj_qkv.weight))
        inputs = Projections(mixed, self.in_proj_b(hidden), self.in_proj_a(hidden))
        out = recur(self, context, inputs, self._own_heads(self.conv1d.weight))

        out = context.answered(self, out)
        gate = self.in_proj_z(context.answered(self, hidden))
        gain = tensor_parallel.copy_to_tensor_model_parallel_region(
            self.norm.weight, self.groups.tp
        )
        return self.out_proj(rms_norm(out, gain, self.epsilon).flatten(2) * F.silu(gate))

    def _own_heads(self, stretch: Tensor) -> Tensor:
        if self.ranks == 1:
            return stretch
        group = self.groups.tp
        whole = tensor_parallel.gather_from_sequence_parallel_region(stretch, group=group)
        sections = whole.split(self.sections)
        return torch.cat([section.chunk(self.ranks)[group.rank()] for section in sections])
