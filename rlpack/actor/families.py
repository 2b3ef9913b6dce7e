"""The Hugging Face architectures that rlpack builds, and what it refuses in their configs."""

from pathlib import Path
from typing import Any

import torch

from rlpack.actor.parallel import Parallel
from rlpack.ops.layers import Rope

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe")
ROPE_TYPES = (
    "default",
    "linear",
    "llama3",
    "yarn",
)  # the others change with a batch's longest sample
ONLY = {  # config field: the one value that is implemented
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "use_sliding_window": False,
    "sliding_window": None,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "is_causal": True,
}


def model_folder(name_or_folder: str | Path, weights: bool = True) -> Path:
    """A local folder, or the hub's model of that name in the cache."""
    if (folder := Path(name_or_folder).expanduser()).is_dir():
        return folder.resolve()
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.model", "*.jinja"] + ["model*.safetensors"] * weights
    try:
        return Path(snapshot_download(str(name_or_folder), allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{str(name_or_folder)!r} is neither a folder nor a model on the hub: {error}"
        ) from error


def read_config(folder: Path) -> Any:
    from transformers import AutoConfig

    if not (folder / "config.json").is_file():
        raise ValueError(f"{folder} holds no config.json, so it is not a Hugging Face model")
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def expert_count(config: Any) -> int:
    return config.num_experts if config.model_type == "qwen3_moe" else 0


def check_config(config: Any, parallel: Parallel = Parallel()) -> None:
    """Refuse, by name, a feature that is not implemented or a layout that the model cannot take."""
    if config.model_type not in FAMILIES:
        raise ValueError(
            f"model_type={config.model_type!r} is not implemented; rlpack has {', '.join(FAMILIES)}"
        )
    for name, only in ONLY.items():
        if (value := getattr(config, name, only)) != only:
            raise ValueError(f"the model's {name}={value!r} is not implemented, only {only!r}")
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        raise ValueError(f"the model's layer_types {sorted(other)} are not implemented")
    if (kind := config.rope_parameters["rope_type"]) not in ROPE_TYPES:
        raise ValueError(
            f"the model's rope_type={kind!r} is not implemented; rlpack has {', '.join(ROPE_TYPES)}"
        )
    if (part := config.rope_parameters.get("partial_rotary_factor", 1)) != 1:
        raise ValueError(f"the model's partial_rotary_factor={part} is not implemented")

    experts = expert_count(config)
    ffn = "moe_intermediate_size" if experts else "intermediate_size"
    splits = [
        (name, "tp", parallel.tp) for name in ("num_attention_heads", "num_key_value_heads", ffn)
    ]
    splits += [
        ("num_hidden_layers", "pp * vpp" if parallel.vpp > 1 else "pp", parallel.pp * parallel.vpp)
    ]
    splits += [("num_experts", "ep", parallel.ep)] * bool(experts)
    for name, axis, ways in splits:
        if getattr(config, name) % ways:
            raise ValueError(
                f"{axis}={ways} does not divide the model's {name}={getattr(config, name)}"
            )
    if parallel.ep > 1 and not experts:
        raise ValueError(
            f"ep={parallel.ep} needs a mixture of experts, but {config.model_type} is dense"
        )
    if experts and parallel.tp > 1 and not parallel.sequence_parallel:
        raise ValueError("a mixture of experts needs sequence_parallel when tp > 1")


def rope(config: Any) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if (kind := config.rope_parameters["rope_type"]) != "default":
        return Rope(*ROPE_INIT_FUNCTIONS[kind](config))
    dim = head_dim(config)
    return Rope(
        1.0 / config.rope_parameters["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim)
    )
