"""How Megatron fuses and splits a family's weights, from their names and shapes alone."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from rlpack.models.family import ROWS, WeightNames

# Weights that lie in another module than a family names. Transformer Engine fuses each norm into
# the linear layer after it.
ALIASES = {
    "mlp.shared_experts.gate_weight": "mlp.shared_experts.gate.weight",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
}
QKV_PARTS = 3


@dataclass(frozen=True)
class Layout:
    """Where Hugging Face tensors lie in one of Megatron's parameters.

    The parameter's rows form equal groups, and each group holds some rows of each tensor in turn.
    Query, key and value have a group for each key-value head. Everything else has one group.
    """

    names: tuple[str, ...]
    rows: tuple[int, ...]
    """Of each tensor, in one group."""
    split_axis: int | None
    """The axis that tensor parallelism splits."""
    vocab_size: int | None = None
    """For the embedding and the LM head: rows past this are padding."""
    keeps_precision: bool = False

    def span(self, name: str) -> slice:
        """The tensor's rows in each group."""
        place = self.names.index(name)
        start = sum(self.rows[:place])
        return slice(start, start + self.rows[place])

    def view(self, fused: Tensor, name: str) -> Tensor:
        """[groups, rows, ...]: one tensor's part of anything with the parameter's shape."""
        return fused.unflatten(0, (-1, sum(self.rows)))[:, self.span(name)]

    @property
    def is_layer_matrix(self) -> bool:
        """Whether it is an attention, MLP or expert matrix. Only these are ever quantised."""
        is_split_weight = self.split_axis is not None and self.names[0].endswith(".weight")
        return is_split_weight and self.vocab_size is None and not self.keeps_precision


class Heads(NamedTuple):
    """The shape of a layer's attention."""

    queries: int
    keys: int
    width: int


def outer_layout(names: WeightNames, name: str, rows: int, head: str, vocab_size: int) -> Layout:
    """For a parameter outside the layers. `head` is the output layer's Hugging Face name."""
    if name == "decoder.final_layernorm.weight":
        return Layout((names.final_norm,), (rows,), None)
    stored_name = head if name == "output_layer.weight" else names.embedding
    if stored_name == names.value_head:
        return Layout((stored_name,), (rows,), None)
    return Layout((stored_name,), (rows,), ROWS, vocab_size)


def layer_layout(
    names: WeightNames, name: str, rows: int, heads: Heads, layer: int, expert: int | None
) -> Layout:
    """For the parameter that Megatron calls `name` within a layer, counted in the whole model."""
    module, kind = ALIASES.get(name, name).rsplit(".", 1)
    fused = names.layer[module]
    prefix = names.layer_prefix.format(layer=layer)
    stored_names = tuple(f"{prefix}{part.format(expert=expert)}.{kind}" for part in fused.modules)
    parts = len(stored_names)
    if parts == QKV_PARTS:
        query_rows = heads.width * heads.queries // heads.keys
        return Layout(stored_names, (query_rows, heads.width, heads.width), fused.split_axis)
    each = (rows // parts,) * parts
    return Layout(stored_names, each, fused.split_axis, keeps_precision=fused.keeps_precision)
