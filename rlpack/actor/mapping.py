"""Hugging Face tensors as views of Megatron's parameters. Loading writes to them, export reads them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state as mpu
from torch import Tensor, nn

EMBEDDING, LM_HEAD, VALUE_HEAD = "model.embed_tokens.weight", "lm_head.weight", "score.weight"

# Megatron module: (Hugging Face modules fused in it, the axis that tensor parallelism splits)
LAYER: dict[str, tuple[tuple[str, ...], int | None]] = {
    "input_layernorm": (("input_layernorm",), None),
    "self_attention.linear_qkv": (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), 0),
    "self_attention.q_layernorm": (("self_attn.q_norm",), None),
    "self_attention.k_layernorm": (("self_attn.k_norm",), None),
    "self_attention.linear_proj": (("self_attn.o_proj",), 1),
    "pre_mlp_layernorm": (("post_attention_layernorm",), None),
    "mlp.router": (("mlp.gate",), None),
    "mlp.linear_fc1": (("mlp.gate_proj", "mlp.up_proj"), 0),
    "mlp.linear_fc2": (("mlp.down_proj",), 1),
}
TE_NORMS = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
}
EXPERT = re.compile(r"mlp\.experts\.(?:local_experts\.(\d+)\.)?(linear_fc\d\.weight)(\d*)")


class Shard(NamedTuple):
    """This rank's part of one Hugging Face tensor."""

    name: str
    axis: int | None
    """The axis that tensor parallelism splits."""
    fused: Tensor
    """What holds it. Its rows form `groups` equal groups: q, k and v are interleaved by key-value head."""
    groups: int
    rows: slice
    """The shard's rows in each group."""
    parameter: Tensor
    """`fused` as the model holds it, with its attributes."""

    @property
    def view(self) -> Tensor:
        """[groups, rows, ...]."""
        return self.fused.unflatten(0, (self.groups, -1))[:, self.rows]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.groups * (self.rows.stop - self.rows.start), *self.fused.shape[1:])


def _value(parameter: nn.Parameter) -> Tensor:
    return parameter.detach()


def shards(
    chunks: Sequence[Any], pick: Callable[[nn.Parameter], Tensor] = _value
) -> Iterator[Shard]:
    """Views of each parameter, or of the tensor of its shape that `pick` returns, such as its gradient."""
    for gpt in chunks:
        for name, parameter in gpt.named_parameters():
            names, axis = _names(gpt, name)
            groups, sizes = _fusion(gpt.config, len(names), len(parameter))
            fused = pick(parameter)
            source = parameter if pick is _value else fused
            for name, rows in zip(names, pairwise([0, *accumulate(sizes)]), strict=True):
                yield Shard(name, axis, fused, groups, slice(*rows), source)


def _fusion(config: Any, parts: int, rows: int) -> tuple[int, list[int]]:
    if parts < 3:
        return 1, [rows // parts] * parts
    sizes = [
        config.kv_channels * heads
        for heads in (config.num_attention_heads // config.num_query_groups, 1, 1)
    ]
    return rows // sum(sizes), sizes


def _names(gpt: Any, name: str) -> tuple[list[str], int | None]:
    if name == "decoder.final_layernorm.weight":
        return ["model.norm.weight"], None
    if name == "output_layer.weight" and isinstance(gpt.output_layer, nn.Linear):
        return [VALUE_HEAD], None
    if not name.startswith("decoder.layers."):
        return [
            EMBEDDING
            if name.startswith("embedding.") or gpt.share_embeddings_and_output_weights
            else LM_HEAD
        ], 0
    local, name = name.removeprefix("decoder.layers.").split(".", 1)
    layer, name, mlp = gpt.decoder.layers[int(local)], TE_NORMS.get(name, name), "mlp."
    if expert := EXPERT.fullmatch(name):
        name = f"mlp.{expert[2]}"
        mlp = f"mlp.experts.{layer.mlp.local_expert_indices[int(expert[1] or expert[3])]}."
    module, kind = name.rsplit(".", 1)
    modules, axis = LAYER[module]
    return [
        f"model.layers.{layer.layer_number - 1}.{m.replace('mlp.', mlp)}.{kind}" for m in modules
    ], axis


@torch.no_grad()
def load(chunks: Sequence[Any], weights: Mapping[str, Tensor], vocab_size: int) -> None:
    """Copy this rank's slices of whole Hugging Face tensors into the model."""
    rank, ways = mpu.get_tensor_model_parallel_rank(), mpu.get_tensor_model_parallel_world_size()
    for shard in shards(chunks):
        if shard.name not in weights:
            if shard.name == VALUE_HEAD:
                continue
            raise ValueError(f"the checkpoint has no tensor {shard.name}")
        whole, expected = weights[shard.name], list(shard.shape)
        if shard.axis is not None:
            expected[shard.axis] = (
                vocab_size if shard.name in (EMBEDDING, LM_HEAD) else expected[shard.axis] * ways
            )
        if list(whole.shape) != expected:
            raise ValueError(
                f"{shard.name} has shape {list(whole.shape)}, but the config implies {expected}"
            )
        if shard.axis is not None:
            size = shard.shape[shard.axis]
            whole = whole.movedim(shard.axis, 0)[rank * size : (rank + 1) * size].movedim(
                0, shard.axis
            )
        if len(whole) < shard.shape[0]:  # the vocabulary's padding
            whole = torch.cat(
                [whole, whole.new_zeros(shard.shape[0] - len(whole), *whole.shape[1:])]
            )
        shard.view.copy_(whole.reshape(shard.view.shape))
