"""The multiply-adds of a model's average layer, from a Hugging Face or a Megatron config."""

from typing import Any, NamedTuple

DEFAULT_FFN_RATIO = 4
MLP_MATRICES = 3  # gate, up and down
STATE_PRODUCTS = 3  # a recurrent layer reads its state by key and by query, and writes to it
EXPERT_COUNT_NAMES = ("num_moe_experts", "num_experts", "num_local_experts", "n_routed_experts")
WINDOWED_LAYERS = ("sliding_attention", "chunked_attention")
LAYERS_WITHOUT_ATTENTION = ("linear_attention", "conv", "mlp", "moe")


class LayerWork(NamedTuple):
    """In multiply-adds."""

    token: float
    """All that a token costs wherever it stands: matrices, and any recurrence."""
    pair: float
    """One query attending to one key, in the layers that see a whole sample."""
    windowed_pair: float = 0.0
    """The same in the layers that have a window."""
    window: int | None = None

    @classmethod
    def of(cls, *, hidden: int, ffn: int, heads: int, kv_heads: int, head_dim: int) -> "LayerWork":
        """For plain attention. The arguments are those of `Cost.of`."""
        attention_widths = 2 * (heads + kv_heads) * head_dim  # query and output, key and value
        token = hidden * (attention_widths + MLP_MATRICES * ffn)
        return cls(token, pair=2 * heads * head_dim)  # a score, and a weighted value

    @classmethod
    def from_config(cls, config: Any) -> "LayerWork":
        """Raises an `AttributeError` without `hidden_size` or `num_attention_heads`."""
        attention = _attention(config)
        window = _window(config)
        kinds = _layer_kinds(config, window)
        windowed = sum(kind in WINDOWED_LAYERS for kind in kinds) / len(kinds)
        others = sum(kind in LAYERS_WITHOUT_ATTENTION for kind in kinds) / len(kinds)
        mixer = (1 - others) * attention.token + others * (_delta_net(config) or attention.token)
        return cls(
            token=mixer + MLP_MATRICES * config.hidden_size * _mlp_width(config),
            pair=(1 - others - windowed) * attention.pair,
            windowed_pair=windowed * attention.pair,
            window=window if windowed else None,
        )


def _read(config: Any, *names: str, default: Any = 0) -> Any:
    """The first of these settings that is there and set."""
    for name in names:
        value = getattr(config, name, None)
        if value:
            return value
    return default


def _attention(config: Any) -> LayerWork:
    """A layer of attention, without its MLP."""
    hidden = config.hidden_size
    heads = config.num_attention_heads
    latent = _read(config, "kv_lora_rank")
    if not latent:
        kv_heads = _read(config, "num_query_groups", "num_key_value_heads", default=heads)
        head_dim = _read(config, "kv_channels", "head_dim", default=hidden // heads)
        return LayerWork.of(hidden=hidden, ffn=0, heads=heads, kv_heads=kv_heads, head_dim=head_dim)

    plain = _read(config, "qk_nope_head_dim", "qk_head_dim")
    rotated = _read(config, "qk_rope_head_dim", "qk_pos_emb_head_dim")
    value = config.v_head_dim
    query_width = heads * (plain + rotated)
    query_latent = _read(config, "q_lora_rank")
    queries = query_latent * (hidden + query_width) if query_latent else hidden * query_width
    keys_and_values = hidden * (latent + rotated) + latent * heads * (plain + value)
    output = heads * value * hidden
    return LayerWork(queries + keys_and_values + output, pair=query_width + heads * value)


def _delta_net(config: Any) -> int:
    """A token's work in a gated delta net, or 0 if the model has another kind of layer."""
    key_width = _read(config, "linear_key_head_dim")
    keys = _read(config, "linear_num_key_heads") * key_width
    values = _read(config, "linear_num_value_heads") * _read(config, "linear_value_head_dim")
    projections = 2 * keys + 3 * values  # query and key; value, gate and output
    return config.hidden_size * projections + STATE_PRODUCTS * key_width * values


def _mlp_width(config: Any) -> int:
    """With experts, that of all those that a token passes."""
    default = DEFAULT_FFN_RATIO * config.hidden_size
    dense = _read(config, "ffn_hidden_size", "intermediate_size", default=default)
    if not _read(config, *EXPERT_COUNT_NAMES):
        return dense
    expert = _read(config, "moe_ffn_hidden_size", "moe_intermediate_size", default=dense)
    routed = expert * _read(config, "moe_router_topk", "num_experts_per_tok", default=1)
    shared = _read(config, "moe_shared_expert_intermediate_size", "shared_expert_intermediate_size")
    return routed + (shared or expert * _read(config, "n_shared_experts"))


def _window(config: Any) -> int | None:
    return _read(config, "sliding_window", "attention_chunk_size", default=None)


def _layer_kinds(config: Any, window: int | None) -> list[str]:
    """In transformers' words. It may list only one period of them."""
    period = _read(config, "linear_attention_freq")  # Megatron's: a list, or every n-th is full
    if isinstance(period, list):
        return ["linear_attention" if is_linear else "full_attention" for is_linear in period]
    if period:
        return ["linear_attention"] * (period - 1) + ["full_attention"]
    return _read(config, "layer_types") or ["sliding_attention" if window else "full_attention"]
