"""A checkpoint's tensors that training leaves alone: routers' biases, and a vision encoder."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from rlpack.errors import ModelFileError
from rlpack.models.family import experts_of, family_of


class Constants:
    """Every rank keeps them all, on the host and as they were stored.

    Args:
        config: The model's Hugging Face config.
        chunks: This rank's `GPTModel`s, whose routers take their biases from here.
    """

    def __init__(self, config: Any, chunks: Sequence[Any]) -> None:
        self.biases: dict[str, Tensor] = {}
        self.encoder: dict[str, Tensor] = {}
        self._chunks = chunks
        self._names = family_of(config).names
        self._bias_names: dict[int, str] = {}
        self._experts = experts_of(config)
        if self._experts is not None and self._experts.biased is not None:
            layers = range(self._experts.dense_layers, config.get_text_config().num_hidden_layers)
            pattern = self._names.layer_prefix + self._names.expert_bias
            self._bias_names = {layer: pattern.format(layer=layer) for layer in layers}

    @property
    def all(self) -> dict[str, Tensor]:
        return self.biases | self.encoder

    def check(self, weights: Mapping[str, Tensor]) -> None:
        """Raise a `ModelFileError` unless `weights` has every bias. It may lack the encoder."""
        for name in self._bias_names.values():
            assert self._experts is not None
            if name not in weights or weights[name].shape != (self._experts.count,):
                raise ModelFileError(f"the checkpoint has no {name} with a number for each expert")

    def fill(self, weights: Mapping[str, Tensor]) -> None:
        """Take them from whole tensors under Hugging Face names."""
        self.check(weights)
        prefix = self._names.encoder_prefix
        for name in weights:
            if prefix is not None and name.startswith(prefix):
                self.encoder[name] = weights[name].to("cpu", copy=True)
        for name in self._bias_names.values():
            self.biases[name] = weights[name].to("cpu", copy=True).float()
        for gpt in self._chunks:
            for layer in gpt.decoder.layers:
                name = self._bias_names.get(layer.layer_number - 1, "")
                if name:
                    # Megatron's router adds this, but only its own setting would make it learn.
                    router = layer.mlp.router
                    router.expert_bias = self.biases[name].to(router.weight.device)
