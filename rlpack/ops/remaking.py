"""Save how to make a tensor again, in place of the tensor, for the backward pass."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

Remake = Callable[[], Tensor]

_recipes: ContextVar[dict[int, Remake] | None] = ContextVar("recipes", default=None)


@contextlib.contextmanager
def remade_for_backward(*recipes: tuple[Tensor, Remake]) -> Iterator[None]:
    """Within this, whoever saves a view of one of these tensors saves its recipe.

    Each recipe is a tensor with storage of its own, and a function that makes an equal one.
    """
    token = _recipes.set({_storage(tensor): remake for tensor, remake in recipes})
    try:
        with torch.autograd.graph.saved_tensors_hooks(saved_for_backward, lambda get: get()):
            yield
    finally:
        _recipes.reset(token)


def saved_for_backward(tensor: Tensor) -> Remake:
    """A function that gives `tensor` back: by a recipe in force, or else by holding on to it."""
    remake = (_recipes.get() or {}).get(_storage(tensor))
    if remake is None:
        kept = tensor.detach()
        return lambda: kept
    layout = (tensor.shape, tensor.stride(), tensor.storage_offset())
    return lambda: remake().as_strided(*layout)


def _storage(tensor: Tensor) -> int:
    # An address would not tell tensors apart on the meta device, where all have 0.
    return id(tensor.untyped_storage())
