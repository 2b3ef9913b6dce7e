"""Decide, once for each model, whether rlpack is exact on it."""

import contextlib
import logging
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedConfig, PreTrainedModel

from rlpack.errors import UnsupportedError
from rlpack.integrations.transformers.backend import attending
from rlpack.integrations.transformers.logits import LogitChange
from rlpack.integrations.transformers.mixers import KEYWORD, Mixing
from rlpack.integrations.transformers.packed_attention import PackedAttention
from rlpack.integrations.transformers.probe import Probe
from rlpack.models.sharing import Obstacle, Part, Support, Trait
from rlpack.models.transformers_traits import adapter_configs, head_of, noise_settings, read_support
from rlpack.packing.cost import Cost
from rlpack.packing.spec import Spec

logger = logging.getLogger(__name__)

NEEDED = Part.HEAD | Part.ATTENTION
ENCODER_CONFIGS = ("vision_config", "audio_config")


@dataclass
class Accepted:
    """What each call needs to know of a probed model. It does not keep the model alive."""

    fingerprint: tuple[Any, ...]
    probed: Support
    configs: list[Any]
    """Every config that a layer may read its attention backend from."""
    cost: Cost
    noise: list[tuple[weakref.ref[nn.Module], str | None]]
    """The layers that may be random in training, and the attribute with the rate of each."""
    reuses_layers: bool
    """Whether one attention module runs several times in a pass, so that it names no one state."""
    has_mixers: bool
    """Whether it has recurrent layers or convolutions."""
    logit_change: LogitChange
    has_warned: bool = False

    @contextlib.contextmanager
    def calling(self, attention: PackedAttention) -> Iterator[dict[str, Any]]:
        """Surrounds one call of the model on a packed batch, and gives that call's arguments.

        Raises:
            UnsupportedError: The call did not reach the recurrent layers as the probe's did.
        """
        inputs = attention.model_inputs()
        if self.has_mixers:
            inputs[KEYWORD] = Mixing(attention.recurrence())
        with attending(self.configs, attention):
            yield inputs
        if self.has_mixers and not inputs[KEYWORD].was_used:
            raise UnsupportedError(f"{self.probed.model} did not pass keywords on to its layers")

    def warn_of_dropout(self) -> None:
        """Say once that the model will share nothing in training, if that is so."""
        dropout = None if self.has_warned else self.dropout(active_only=False)
        self.has_warned = True
        if dropout is not None:
            message = "rlpack: %s has %s, so it shares no prefixes in training mode"
            logger.warning(message, self.probed.model, dropout)

    def dropout(self, *, active_only: bool) -> Obstacle | None:
        """The first layer with a rate above 0. With `active_only`, it must be in training mode."""
        for reference, name in self.noise:
            layer = reference()
            if layer is None or (active_only and not layer.training):
                continue
            if name is None:
                return Obstacle(Trait.DROPOUT, f"{type(layer).__module__} samples for each token")
            rate = getattr(layer, name)
            # Adapters keep one rate for each adapter name.
            rates = rate.values() if isinstance(rate, dict) else [rate]
            if any(rates):
                return Obstacle(Trait.DROPOUT, f"{type(layer).__name__}.{name} is {rate}")
        return None


_accepted: weakref.WeakKeyDictionary[nn.Module, Accepted] = weakref.WeakKeyDictionary()


def check(model: nn.Module, *, spec: Spec = Spec(recipe="none")) -> None:
    """Refuse a model that `log_probs` would get wrong, before training starts.

    The first `log_probs` call does the same. The answer depends on no batch, nor on whether the
    model is in training mode. It takes a few forward passes of a few tokens, so every rank of a
    sharded model must call it. Weights, gradients and random generators stay as they were.

    Args:
        model: A transformers causal LM, or a PEFT, DDP or FSDP wrapper around one.
        spec: The one that `log_probs` will be given. Its recipe matters to FP8 layers.

    Raises:
        UnsupportedError: It names the model and what rlpack cannot do for it.
    """
    lm = language_model(model)
    accept(model, lm, spec, lm.device).warn_of_dropout()


def language_model(model: nn.Module) -> Any:
    """The outermost `PreTrainedModel` in `model`.

    Raises:
        UnsupportedError: There is none.
    """
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
    raise UnsupportedError(
        f"{type(model).__name__} is not, and does not wrap, a transformers causal LM"
    )


def accept(
    model: nn.Module, lm: Any, spec: Spec, device: torch.device, needs: Part = NEEDED
) -> Accepted:
    """Check `model`, which is or wraps `lm` and takes its input on `device`.

    Raises:
        UnsupportedError: These parts of rlpack would get the model wrong.
    """
    if isinstance(model, DistributedDataParallel):
        # Beneath it, the probe needs no other rank.
        model = model.module
    support = read_support(model, lm)
    support.require(needs)
    if head_of(lm) is None:  # the probe reads hidden states there
        support.require(Part.HEAD)

    fingerprint = _fingerprint(model, lm)
    accepted = _accepted.get(model)
    if accepted is not None and accepted.fingerprint == fingerprint:
        accepted.probed.require(needs)
        return accepted

    configs = _configs(lm)
    probe = Probe(model, lm, configs, spec.recipe)
    probe.run(device)
    probed = Support(type(lm).__name__, tuple(probe.obstacles))

    noise = [(weakref.ref(layer), name) for layer, name in noise_settings(lm)]
    accepted = Accepted(
        fingerprint=fingerprint,
        probed=probed,
        configs=configs,
        cost=cost_of(lm.config),
        noise=noise,
        reuses_layers=probe.reuses_layers,
        has_mixers=probe.has_mixers,
        logit_change=probe.logit_change,
    )
    _accepted[model] = accepted
    probed.require(needs)
    return accepted


def _fingerprint(model: nn.Module, lm: Any) -> tuple[Any, ...]:
    """Changes when the model gets another head or adapter, and must be probed again."""
    head = head_of(lm)
    adapters = [id(config) for config in adapter_configs(model, lm)]
    return id(head), "forward" in vars(head), tuple(head._forward_hooks), *adapters


def _configs(lm: Any) -> list[Any]:
    """All but those of encoders, which verl runs on a dummy image even in a batch of text."""
    encoders = [id(getattr(lm.config, name, None)) for name in ENCODER_CONFIGS]
    configs = {}
    for module in lm.modules():
        config = vars(module).get("config")
        if isinstance(config, PreTrainedConfig) and id(config) not in encoders:
            configs[id(config)] = config
    return list(configs.values())


def cost_of(config: Any) -> Cost:
    """The cost model for a transformers config."""
    try:
        return Cost.from_config(config.get_text_config(decoder=True))
    except (AttributeError, TypeError, RuntimeError):
        # The layers differ in shape. A cost only decides which prefixes are worth sharing.
        return Cost()
