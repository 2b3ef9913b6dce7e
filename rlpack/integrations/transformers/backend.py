"""rlpack as one of transformers' attention backends, selected only for the length of a call.

A model asks its backend for a mask for each kind of layer, and hands that mask down to the
backend's attention function. rlpack's mask is no tensor: it carries the call's own attention, and
the layer's window. So nothing depends on a model passing keyword arguments on to its layers.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from rlpack.integrations.transformers.row_numbers import TruePositions
from rlpack.ops.patching import replaced

NAME = "rlpack"


class Attention(Protocol):
    """What one call of a model does in place of attention."""

    @property
    def positions(self) -> Tensor:
        """[rows]: each row's place in its sample."""

    def __call__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Any,
        **options: Any,
    ) -> Tensor:
        """[rows, heads, d] from [rows, heads or kv_heads, d], given the layer's mask."""


_current: ContextVar[Attention] = ContextVar("rlpack_attention")


class Mask:
    """A kind of layer, as the model described it. Not a dataclass, which FSDP would copy."""

    def __init__(
        self,
        *,
        mask_function: Callable[..., Any],
        local_size: int | None = None,
        use_vmap: bool = False,
        **options: Any,
    ) -> None:
        self.attention = _current.get()
        # (batch, head, query position, key position) -> whether the query sees the key.
        self.sees = mask_function
        # The length of the sliding window or of a chunk.
        self.size = local_size
        # transformers asks for vmap when a model adds a rule of its own to the mask.
        self.custom = use_vmap
        self.selection = contextlib.ExitStack()
        self.device = options.get("device")

    def is_chunked(self) -> bool:
        """Position 0 sees the one before it in a sliding window, but opens a new chunk."""
        # No later chunk will do: a rule may look positions up in a tensor that is shorter.
        batch, head, query, key = torch.tensor([0, 0, 0, -1], device=self.device)
        return not self.sees(batch, head, query, key)


@contextlib.contextmanager
def attending(configs: Iterable[Any], attention: Attention) -> Iterator[None]:
    """Within the block, layers with one of these configs use `attention`."""
    token = _current.set(attention)
    try:
        with contextlib.ExitStack() as stack:
            for config in configs:
                stack.enter_context(_selected(config))
            yield
    finally:
        _current.reset(token)


def follow_masks(layer: nn.Module, counts_rows: bool = False) -> None:
    """Make an attention layer select rlpack whenever it is given one of rlpack's masks.

    Gradient checkpointing calls the layer again in the backward pass, after `attending` has ended.

    Args:
        layer: The module that calls the attention backend.
        counts_rows: Whether it reads positions from `torch.arange`, and must be given true ones.
    """
    hooks = layer._forward_pre_hooks.values()
    if _select not in hooks:
        layer.register_forward_pre_hook(_select, with_kwargs=True)
        layer.register_forward_hook(_deselect, with_kwargs=True, always_call=True)
    if counts_rows and _renumber not in hooks:
        layer.register_forward_pre_hook(_renumber, with_kwargs=True)


def _selected(config: Any) -> contextlib.AbstractContextManager[None]:
    # `set_attn_implementation` would visit every module, twice a call.
    return replaced(config, "_attn_implementation_internal", NAME)


def _select(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for mask in _masks_among(args, kwargs):
        mask.selection.enter_context(_selected(layer.config))


def _renumber(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for mask in _masks_among(args, kwargs):
        mask.selection.enter_context(TruePositions(mask.attention.positions))


def _deselect(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
    for mask in _masks_among(args, kwargs):
        mask.selection.close()


def _masks_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Mask]:
    return [argument for argument in (*args, *kwargs.values()) if isinstance(argument, Mask)]


@torch.compiler.disable  # what it does on the host differs with each batch
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    # Only a model that will be refused comes with some other mask, and the probe words that.
    attention = attention_mask.attention if isinstance(attention_mask, Mask) else _current.get()
    # Under autocast, RoPE and norms leave queries and keys wider than the values.
    query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return attention(module, query, key, value, attention_mask, **options)[None], None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, Mask)
