"""What Megatron leaves out of a model that is built to be loaded, and not initialised."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def required_settings(interleaved: bool) -> dict[str, Any]:
    """`TransformerConfig` fields that a pipeline of varying shapes needs. All versions."""
    return {
        # 0.16 accepts varying lengths only with this dispatcher, even in a dense model.
        "moe_token_dispatcher_type": "alltoall",
        # Without overlap, two interleaved stages mix up their messages.
        "overlap_p2p_comm": interleaved,
        "batch_p2p_comm": not interleaved,
    }


@contextlib.contextmanager
def without_notices() -> Iterator[None]:
    """On 0.16, a `TransformerConfig` warns that one of its own defaults is deprecated."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "full scope is deprecated")
        yield


def mark_as_split(parameter: Tensor, axis: int) -> None:
    """Megatron marks only what it initialises, yet its gradient norm needs it. All versions."""
    vars(parameter).update(tensor_model_parallel=True, partition_dim=axis)


def mark_as_output_layer(layer: nn.Module) -> None:
    """`GPTModel` asks any output layer whether it gathers. Not needed on 0.16."""
    vars(layer)["gather_output"] = False


def keep_gradients_behind_frozen_embedding(gpt: Any) -> None:
    """A recomputed layer gets no gradient unless its input wants one. All versions."""

    def want_gradient(module: nn.Module, inputs: Any, output: Tensor) -> None:
        if torch.is_grad_enabled():
            output.requires_grad_()

    if gpt.pre_process:
        gpt.embedding.register_forward_hook(want_gradient)


def expert_submodules(experts: Any) -> Any:
    """The `MLPSubmodules` in a back end's experts: a pair on 0.16, a partial on 0.21."""
    return experts[1] if isinstance(experts, tuple) else experts.keywords["submodules"]
