"""A family describes a Hugging Face architecture once: its layers, and the names of its weights.

Each file in `rlpack.models.families` holds one or more. The model builder, the loader, the export
and the checkpoints all read them from there.
"""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import torch

from rlpack.errors import UnsupportedError
from rlpack.models import families
from rlpack.models.sharing import Obstacle, Part, Support, Trait
from rlpack.ops.layers import Rope

# The other kinds change their frequencies with the longest sample of a batch.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")

# A config field, the one value that rlpack's layers implement, and what another value means.
PLAIN_VALUES: dict[str, tuple[Any, Trait]] = {
    "use_sliding_window": (False, Trait.SLIDING_WINDOW),
    "sliding_window": (None, Trait.SLIDING_WINDOW),
    "attention_dropout": (0, Trait.ATTENTION_DROPOUT),
    "is_causal": (True, Trait.NOT_CAUSAL),
    "hidden_act": ("silu", Trait.UNKNOWN_MODEL),
    "attention_bias": (False, Trait.UNKNOWN_MODEL),
    "mlp_bias": (False, Trait.UNKNOWN_MODEL),
    "decoder_sparse_step": (1, Trait.UNKNOWN_MODEL),
    "mlp_only_layers": ([], Trait.UNKNOWN_MODEL),
}

DELTA_NET = "linear_attention"
ROWS = 0
COLUMNS = 1


@dataclass(frozen=True)
class Fused:
    """The Hugging Face modules that one Megatron module holds, in the order of its rows."""

    modules: tuple[str, ...]
    """Relative to their layer."""
    split_axis: int | None = None
    """The axis that tensor parallelism splits. Only these matrices are ever quantised."""
    keeps_precision: bool = False
    """Marks a linear layer or a convolution that is never quantised."""


LLAMA_LAYER = {
    "input_layernorm": Fused(("input_layernorm",)),
    "self_attention.linear_qkv": Fused(
        ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), ROWS
    ),
    "self_attention.q_layernorm": Fused(("self_attn.q_norm",)),
    "self_attention.k_layernorm": Fused(("self_attn.k_norm",)),
    "self_attention.linear_proj": Fused(("self_attn.o_proj",), COLUMNS),
    "pre_mlp_layernorm": Fused(("post_attention_layernorm",)),
    "mlp.linear_fc1": Fused(("mlp.gate_proj", "mlp.up_proj"), ROWS),
    "mlp.linear_fc2": Fused(("mlp.down_proj",), COLUMNS),
    "mlp.router": Fused(("mlp.gate",), keeps_precision=True),
    "mlp.experts.linear_fc1": Fused(
        ("mlp.experts.{expert}.gate_proj", "mlp.experts.{expert}.up_proj"), ROWS
    ),
    "mlp.experts.linear_fc2": Fused(("mlp.experts.{expert}.down_proj",), COLUMNS),
}


def shared_expert_names(module: str) -> dict[str, Fused]:
    """The entries of `WeightNames.layer` for an expert that every token passes."""
    return {
        "mlp.shared_experts.linear_fc1": Fused((f"{module}.gate_proj", f"{module}.up_proj"), ROWS),
        "mlp.shared_experts.linear_fc2": Fused((f"{module}.down_proj",), COLUMNS),
    }


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """Where a checkpoint keeps each weight. The defaults are Llama's, which most models took."""

    embedding: str = "model.embed_tokens.weight"
    final_norm: str = "model.norm.weight"
    lm_head: str = "lm_head.weight"
    value_head: str = "score.weight"
    layer_prefix: str = "model.layers.{layer}."
    layer: Mapping[str, Fused] = field(default_factory=lambda: LLAMA_LAYER)
    """By the name of Megatron's module within its layer."""
    expert_bias: str = "mlp.gate.e_score_correction_bias"
    """Relative to its layer."""
    encoder_prefix: str | None = None
    """Of a vision encoder's weights, which are not trained, and are saved as they were loaded."""


@dataclass(frozen=True, kw_only=True)
class BiasedRouting:
    """DeepSeek's router: sigmoid scores, with a fixed bias that counts only for the choice."""

    scale: float
    """A factor on the chosen experts' weights."""
    groups: int | None = None
    groups_per_token: int | None = None
    """A token's experts lie in no more groups than this."""


@dataclass(frozen=True, kw_only=True)
class Experts:
    """The mixture of experts that stands in for each layer's MLP."""

    count: int
    per_token: int
    width: int
    """Of one expert's MLP."""
    normalized: bool
    """Whether the weights of a token's experts are scaled to add up to 1."""
    shared_width: int = 0
    """Of the MLP that every token passes as well."""
    has_shared_gate: bool = False
    """Whether a token weighs that MLP's output."""
    dense_layers: int = 0
    """The first layers, which have a plain MLP."""
    biased: BiasedRouting | None = None
    """None for a softmax."""


class Attention(Enum):
    """The kind of a family's attention layers."""

    PLAIN = auto()
    GATED = auto()
    """Qwen3.5's: a gate on each head's output, and RoPE on the start of a head."""
    LATENT = auto()
    """DeepSeek's."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """A decoder of pre-norm layers with RMSNorm, RoPE and SwiGLU."""

    model_type: str
    """As in the model's config.json."""
    attention: Attention = Attention.PLAIN
    has_delta_net: bool = False
    """Whether a `linear_attention` in the config's `layer_types` is a gated delta net."""
    centered_norms: bool = False
    """Whether a norm stores its gain less 1."""
    qk_norm: bool = False
    """Whether each head's query and key pass through a norm."""
    qkv_bias: bool = False
    """Whether the query, key and value projections have a bias."""
    experts: Callable[[Any], Experts] | None = None
    """Reads the mixture of experts from a config. None for a dense model."""
    names: WeightNames = WeightNames()


def family_of(config: Any) -> Family:
    """The family of a Hugging Face config.

    Raises:
        UnsupportedError: No file in `rlpack.models.families` has this `model_type`.
    """
    known = {}
    for file in pkgutil.iter_modules(families.__path__):
        module = importlib.import_module(f"{families.__name__}.{file.name}")
        for value in vars(module).values():
            if isinstance(value, Family):
                known[value.model_type] = value
    if config.model_type not in known:
        raise UnsupportedError(
            f"model_type={config.model_type!r} is not implemented; "
            f"rlpack has {', '.join(sorted(known))}"
        )
    return known[config.model_type]


def experts_of(config: Any) -> Experts | None:
    """The mixture of experts that a Hugging Face config describes, if any."""
    read = family_of(config).experts
    return None if read is None else read(config.get_text_config())


def check_config(config: Any) -> None:
    """Refuse a Hugging Face config that rlpack's own layers would get wrong.

    Raises:
        UnsupportedError: It names the family or the field.
    """
    family = family_of(config)
    config = config.get_text_config()
    obstacles = []
    for name, (plain, trait) in PLAIN_VALUES.items():
        value = getattr(config, name, plain)
        if value != plain:
            obstacles.append(Obstacle(trait, f"{name}={value!r}"))

    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
    if family.has_delta_net:
        other_layers.discard(DELTA_NET)
    if other_layers:
        obstacles.append(Obstacle(Trait.OTHER_LAYER, f"layer_types {sorted(other_layers)}"))

    rope_type = config.rope_parameters["rope_type"]
    if rope_type not in ROPE_TYPES:
        obstacles.append(Obstacle(Trait.OTHER_POSITIONS, f"rope_type={rope_type!r}"))
    rotated_share = config.rope_parameters.get("partial_rotary_factor", 1)
    if rotated_share != 1 and family.attention is not Attention.GATED:
        obstacles.append(Obstacle(Trait.OTHER_POSITIONS, f"partial_rotary_factor={rotated_share}"))

    Support(family.model_type, tuple(obstacles)).require(Part.HEAD | Part.ATTENTION)


def head_dim(config: Any) -> int:
    """The width of one attention head."""
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope_of(config: Any) -> Rope:
    """The rotary embedding of a Hugging Face config, with transformers' own frequencies."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    is_latent = family_of(config).attention is Attention.LATENT
    config = config.get_text_config()
    parameters = config.rope_parameters
    if parameters["rope_type"] == "default":
        width = int(head_dim(config) * parameters.get("partial_rotary_factor", 1))
        exponents = torch.arange(0, width, 2).float() / width
        rope = Rope(1.0 / parameters["rope_theta"] ** exponents)
    else:
        rope = Rope(*ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config))
    if is_latent:
        return replace(rope, interleaved=config.rope_interleave, first=config.qk_nope_head_dim)
    return rope
