"""Hugging Face tensors as views of Megatron's parameters. Loading writes to them, export reads."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state as mpu
from torch import Tensor, nn

from rlpack.errors import ModelFileError
from rlpack.models.family import WeightNames
from rlpack.models.layout import Heads, Layout, layer_layout, outer_layout

LAYER_WEIGHT = re.compile(r"decoder\.layers\.(?P<index>\d+)\.(?P<name>.+)")
# Megatron's own experts are numbered modules, and Transformer Engine's are numbered weights.
EXPERT_WEIGHT = re.compile(
    r"mlp\.experts\.(?:local_experts\.(?P<module>\d+)\.)?(?P<name>\w+\.weight)(?P<weight>\d*)"
)


class Shard(NamedTuple):
    """This rank's part of one Hugging Face tensor."""

    name: str
    layout: Layout
    fused: Tensor
    """What holds it: a parameter with all its attributes, or a tensor of the same shape."""

    @property
    def view(self) -> Tensor:
        """[groups, rows, ...]."""
        return self.layout.view(self.fused.detach(), self.name)

    @property
    def shape(self) -> tuple[int, ...]:
        """With the groups joined."""
        groups = len(self.fused) // sum(self.layout.rows)
        span = self.layout.span(self.name)
        return (groups * (span.stop - span.start), *self.fused.shape[1:])


def layouts(chunks: Sequence[Any], names: WeightNames) -> dict[nn.Parameter, Layout]:
    """The layout of each parameter of this rank's `GPTModel`s."""
    found = {}
    for gpt in chunks:
        for name, parameter in gpt.named_parameters():
            found[parameter] = _layout(gpt, names, name, len(parameter))
    return found


def shards(
    parameters: Mapping[nn.Parameter, Layout],
    pick: Callable[[nn.Parameter], Tensor] = lambda parameter: parameter,
) -> Iterator[Shard]:
    """The shards of each parameter, or of what `pick` makes of it, such as its gradient."""
    for parameter, layout in parameters.items():
        fused = pick(parameter)
        for name in layout.names:
            yield Shard(name, layout, fused)


def _layout(gpt: Any, names: WeightNames, name: str, rows: int) -> Layout:
    in_layer = LAYER_WEIGHT.fullmatch(name)
    if in_layer is None:
        head = names.embedding if gpt.share_embeddings_and_output_weights else names.lm_head
        if isinstance(getattr(gpt, "output_layer", None), nn.Linear):
            head = names.value_head
        return outer_layout(names, name, rows, head, gpt.config.rlpack_vocab_size)

    layer = gpt.decoder.layers[int(in_layer["index"])]
    name = in_layer["name"]
    expert = None
    in_expert = EXPERT_WEIGHT.fullmatch(name)
    if in_expert is not None:
        name = f"mlp.experts.{in_expert['name']}"
        expert = layer.mlp.local_expert_indices[int(in_expert["module"] or in_expert["weight"])]
    config = gpt.config
    heads = Heads(config.num_attention_heads, config.num_query_groups, config.kv_channels)
    return layer_layout(names, name, rows, heads, layer.layer_number - 1, expert)


def own_part(shard: Shard, weights: Mapping[str, Tensor]) -> Tensor:
    """This rank's slice of a whole Hugging Face tensor, without the vocabulary's padding.

    Raises:
        ModelFileError: The tensor is missing, or has another shape than the config implies.
    """
    if shard.name not in weights:
        raise ModelFileError(f"the checkpoint has no tensor {shard.name}")
    whole = weights[shard.name]
    axis = shard.layout.split_axis
    expected = list(shard.shape)
    if axis is not None:
        ways = mpu.get_tensor_model_parallel_world_size()
        expected[axis] = shard.layout.vocab_size or expected[axis] * ways
    if list(whole.shape) != expected:
        raise ModelFileError(
            f"{shard.name} has shape {list(whole.shape)}, but the config implies {expected}"
        )
    if axis is None:
        return whole
    size = shard.shape[axis]
    start = mpu.get_tensor_model_parallel_rank() * size
    return whole.movedim(axis, 0)[start : start + size].movedim(0, axis)


@torch.no_grad()
def fill(shard: Shard, weights: Mapping[str, Tensor]) -> None:
    """Copy this rank's slice of a whole Hugging Face tensor into its shard."""
    part = own_part(shard, weights)
    padding_rows = shard.shape[0] - len(part)
    if padding_rows:
        part = torch.cat([part, part.new_zeros(padding_rows, *part.shape[1:])])
    shard.view.copy_(part.reshape(shard.view.shape))
