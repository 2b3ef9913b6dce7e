"""The traits of a transformers model that show in its config, its head and its PEFT adapters.

The rest show only when the model runs, and `rlpack.integrations.transformers` probes for them.
What that integration computes is not listed: windows, sinks, soft caps, dropout and recurrences.
"""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from rlpack.models.sharing import Obstacle, Support, Trait

RECURRENT_LAYER_TYPES = frozenset({"linear_attention", "hybrid"})
# Others pick their keys by a score, for example, which a probe of a few tokens would not show.
KNOWN_LAYER_TYPES = RECURRENT_LAYER_TYPES.union(
    {"full_attention", "sliding_attention", "chunked_attention", "conv", "mlp", "moe"}
)

# These choose their frequencies or their scale by the longest position in the call.
LENGTH_DEPENDENT_ROPE = re.compile("dynamic|longrope|long_mscale")

REFUSED_SETTINGS = {
    "output_router_logits": Trait.ROUTER_LOSS,
}

# A new adapter changes nothing until it is trained, so no probe can tell what it will do. Hence a
# list: the methods that change each token's state from that state alone.
TOKENWISE_PEFT_METHODS = frozenset(
    {
        "ADALORA",
        "ADAMSS",
        "BEFT",
        "BOFT",
        "C3A",
        "DEFT",
        "DELORA",
        "FOURIERFT",
        "FROD",
        "GLORA",
        "GRALORA",
        "HIRA",
        "HRA",
        "IA3",
        "LN_TUNING",
        "LOHA",
        "LOKR",
        "LORA",
        "MISS",
        "OFT",
        "OSF",
        "PACA",
        "PEANUT",
        "PSOFT",
        "PVERA",
        "RANDLORA",
        "ROAD",
        "SHIRA",
        "SUPERTUNING",
        "TINYLORA",
        "TRAINABLE_TOKENS",
        "UNILORA",
        "VBLORA",
        "VERA",
        "WAVEFT",
    }
)
# Activated LoRA searches the row for its invocation. VeLoRA's gradient depends on the whole batch.
REFUSED_PEFT_SETTINGS = ("alora_invocation_tokens", "velora_config")

# The names under which layers keep the rate of something random that they do in training.
NOISE_RATE = re.compile("dropout|pdrop|drop_prob|layerdrop|jitter")
SAMPLING_LAYERS = frozenset({"peft.tuners.pvera.layer"})


def read_support(model: nn.Module, lm: Any) -> Support:
    """List what rules out rlpack, without running the model or visiting its layers.

    Args:
        model: `lm`, or the wrapper around it that will be called.
        lm: A `PreTrainedModel`.

    Returns:
        The obstacles found, under the name of `lm`'s class.
    """
    obstacles = [*_adapter_obstacles(model, lm), *_layer_obstacles(lm), *_head_obstacles(lm)]
    return Support(type(lm).__name__, tuple(obstacles))


def head_of(lm: Any) -> Any:
    """A model's LM head, or else a classifier's last layer, or else None."""
    head = lm.get_output_embeddings()
    return getattr(lm, "score", None) if head is None else head


def recurrent_layer_count(lm: Any) -> int:
    """How many layers have a recurrence, by the model's config."""
    return sum(kind in RECURRENT_LAYER_TYPES for kind in _layer_types(lm))


def _layer_types(lm: Any) -> list[str]:
    return getattr(lm.config.get_text_config(decoder=True), "layer_types", None) or []


def adapter_configs(model: nn.Module, lm: Any) -> list[Any]:
    """The configs of all PEFT adapters, active or not, on `lm` or on a wrapper around it."""
    configs: dict[int, Any] = {}
    for module in model.modules():
        for config in getattr(module, "peft_config", {}).values():
            configs[id(config)] = config
        if module is lm:
            break
    return list(configs.values())


def noise_settings(lm: nn.Module) -> Iterator[tuple[nn.Module, str | None]]:
    """Each layer that may be random in training, with the attribute that holds its rate.

    The attribute is None for a layer that is always random. Layers are asked rather than configs,
    since trainers turn dropout off on the layers.
    """
    for module in lm.modules():
        if type(module).__module__ in SAMPLING_LAYERS:
            yield module, None
        if "Dropout" in type(module).__name__ and hasattr(module, "p"):
            yield module, "p"
        for name, value in vars(module).items():
            if isinstance(value, float | dict) and NOISE_RATE.search(name):
                yield module, name


def _adapter_obstacles(model: nn.Module, lm: Any) -> Iterator[Obstacle]:
    for config in adapter_configs(model, lm):
        method = getattr(config.peft_type, "value", config.peft_type)
        if method not in TOKENWISE_PEFT_METHODS:
            yield Obstacle(Trait.OTHER_ADAPTER, f"PEFT's {method}")
        for name in REFUSED_PEFT_SETTINGS:
            if getattr(config, name, None):
                yield Obstacle(Trait.OTHER_ADAPTER, f"PEFT's {method} with {name}")


def _layer_obstacles(lm: Any) -> Iterator[Obstacle]:
    config = lm.config.get_text_config(decoder=True)
    other_layers = set(_layer_types(lm)) - KNOWN_LAYER_TYPES
    if other_layers:
        yield Obstacle(Trait.OTHER_LAYER, f"layer_types has {', '.join(sorted(other_layers))}")

    # Many models that use a backend do not declare it.
    if not (lm.is_backend_compatible() or lm._can_set_attn_implementation()):
        yield Obstacle(Trait.OTHER_ATTENTION, "it does not support attention backends")

    rope = LENGTH_DEPENDENT_ROPE.search(str(getattr(config, "rope_parameters", "")))
    if rope:
        evidence = f"rope_parameters has {rope[0]}, which depends on the longest sample"
        yield Obstacle(Trait.OTHER_POSITIONS, evidence)

    for name, trait in REFUSED_SETTINGS.items():
        if getattr(config, name, None):
            yield Obstacle(trait, name)


def _head_obstacles(lm: Any) -> Iterator[Obstacle]:
    head = lm.get_output_embeddings()
    if head is None:
        yield Obstacle(Trait.OTHER_HEAD, "get_output_embeddings() finds none")
    elif getattr(type(head), "forward", None) is not nn.Linear.forward:
        yield Obstacle(Trait.OTHER_HEAD, f"{type(head).__module__}.{type(head).__name__}")
