"""Gradients are summed in fp32, and `.grad` stays the one truth that torch users know.

Clearing, clipping or replacing `.grad` works at any time. Behind it stands an fp32 tensor:

- With an `Optimizer`, that is its buffer, and `.grad` is a view of it.
- Without one, a bf16 model keeps its `.grad` in bf16, which torch's optimizers need. The fp32 sum
  is kept beside it, and counts wherever `.grad` is still its rounding.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rlpack.errors import CallOrderError


def where_unchanged(precise: Tensor, rounded: Tensor) -> Tensor:
    """fp32 `precise` wherever `rounded` is still its rounding, and `rounded` elsewhere."""
    return torch.where(precise.to(rounded.dtype) == rounded, precise, rounded)


class Gradients:
    """The gradients of one model's parameters on this rank."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters = list(parameters)
        self._sums: dict[nn.Parameter, Tensor] = {}
        self._is_partial = False
        self._is_summing = False
        self._views: dict[nn.Parameter, weakref.ref[Tensor]] = {}
        """The views of an optimizer's buffer that have been handed out as `.grad`."""
        self._versions: dict[nn.Parameter, tuple[int, int]] = {}

    def total(self, parameter: nn.Parameter) -> Tensor:
        """A parameter's gradient in fp32; zeros if it has none."""
        gradient = parameter.grad
        if gradient is None:
            return torch.zeros_like(parameter, dtype=torch.float32)
        if gradient.dtype != torch.float32 and parameter in self._sums:
            return where_unchanged(self._sums[parameter], gradient)
        return gradient.float()

    def covers(self, parameters: Iterable[nn.Parameter]) -> bool:
        """Whether these are still the parameters that it was made for."""
        return list(map(id, parameters)) == list(map(id, self._parameters))

    def clear(self) -> None:
        """Forget what stands behind `.grad`, once that has been cleared."""
        self._sums.clear()
        self._is_partial = False
        for parameter in self._parameters:
            if parameter.grad is None:
                self._take_back_view(parameter)
        self.note_versions()

    def note_versions(self) -> None:
        """Remember the gradients as rlpack leaves them."""
        self._versions = self._current_versions()

    def refuse_edits(self) -> None:
        """For several ranks: raise a `CallOrderError` if the caller has changed a gradient."""
        if not self._current_versions().items() <= self._versions.items():
            raise CallOrderError(
                ".grad was changed after the last backward pass, but on several ranks it is only "
                "this rank's part of the gradient. Use the Optimizer's clip_grad and weight_decay, "
                "and put any scale in the loss"
            )

    def refuse_partial(self) -> None:
        """Raise a `CallOrderError` if the gradient holds part of a pass that failed."""
        if self._is_partial and self._any():
            raise CallOrderError(
                "a backward pass failed halfway, and the gradient holds part of it: "
                "call zero_grad() and start the mini-batch again"
            )

    def collect(self) -> None:
        """Bring each gradient that exists into the optimizer's buffer, wherever it was put."""
        for parameter in self._parameters:
            if hasattr(parameter, "main_grad") and parameter.grad is not None:
                self._widen(parameter)
        self.note_versions()

    @contextlib.contextmanager
    def summing(self) -> Iterator[None]:
        """Surrounds backward passes that rlpack runs, one for each micro-batch. It may nest."""
        if self._is_summing:
            yield
            return
        had_gradient = self._any()
        self._is_partial &= had_gradient
        trained = self._widen_all()
        for parameter in trained:
            # Lets autograd add a bf16 gradient to the fp32 sum without a copy.
            parameter.grad_dtype = None
        self._is_summing = True
        try:
            yield
        except BaseException:
            self._is_partial = had_gradient
            if not had_gradient:  # then nothing is lost by dropping what the pass added
                for parameter in trained:
                    parameter.grad = None
            raise
        finally:
            self._is_summing = False
            for parameter in trained:
                parameter.grad_dtype = torch.float32
            self._narrow_all()
            self.note_versions()

    def sum_backward_of(self, outputs: Tensor) -> None:
        """Do as `summing` does, whenever the caller's own backward pass reaches `outputs`."""

        def begin(_: Tensor) -> None:
            had_none = [parameter for parameter in self._parameters if parameter.grad is None]
            self._widen_all()
            # The engine calls this when the whole backward pass is over, as it does for DDP.
            finish = functools.partial(end, had_none, self._current_versions())
            torch.autograd.Variable._execution_engine.queue_callback(finish)

        def end(had_none: list[nn.Parameter], before: dict[nn.Parameter, tuple[int, int]]) -> None:
            after = self._current_versions()
            for parameter in had_none:
                if after.get(parameter) == before.get(parameter):  # as after `autograd.grad`
                    parameter.grad = None
            self._narrow_all()
            self.note_versions()

        if outputs.requires_grad:
            outputs.register_hook(begin)

    def _current_versions(self) -> dict[nn.Parameter, tuple[int, int]]:
        return {
            parameter: (parameter.grad.data_ptr(), parameter.grad._version)
            for parameter in self._parameters
            if parameter.grad is not None
        }

    def _take_back_view(self, parameter: nn.Parameter) -> None:
        """A caller who still holds an earlier `.grad` gets a copy, before the buffer is reused."""
        reference = self._views.pop(parameter, None)
        view = None if reference is None else reference()
        if view is not None:
            view.data = view.clone()

    def _any(self) -> bool:
        return any(parameter.grad is not None for parameter in self._parameters)

    def _widen_all(self) -> list[nn.Parameter]:
        trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        for parameter in trained:
            self._widen(parameter)
        return trained

    def _widen(self, parameter: nn.Parameter) -> None:
        gradient = parameter.grad
        buffer = getattr(parameter, "main_grad", None)
        if buffer is None:
            _set_gradient(parameter, self.total(parameter), torch.float32)
        elif gradient is None or gradient.data_ptr() != buffer.data_ptr():
            self._take_back_view(parameter)
            if gradient is None:
                buffer.zero_()
            else:
                buffer.copy_(self.total(parameter))
            view = buffer.detach()
            self._views[parameter] = weakref.ref(view)
            _set_gradient(parameter, view, torch.float32)
        self._sums.pop(parameter, None)

    def _narrow_all(self) -> None:
        for parameter in self._parameters:
            if parameter.grad_dtype == parameter.dtype or hasattr(parameter, "main_grad"):
                continue
            total = parameter.grad
            if total is not None:
                self._sums[parameter] = total
                total = total.to(parameter.dtype)
            _set_gradient(parameter, total, parameter.dtype)


def _set_gradient(parameter: nn.Parameter, gradient: Tensor | None, dtype: torch.dtype) -> None:
    parameter.grad = None  # torch changes the dtype only while there is no gradient
    parameter.grad_dtype = dtype
    parameter.grad = gradient


def refuse_other_optimizers(parameters: Iterable[nn.Parameter]) -> None:
    """For a model on several ranks, where `.grad` is only this rank's part of the gradient."""
    for parameter in parameters:
        vars(parameter)["rlpack_unreduced"] = True
    _watch_torch_optimizers()


@functools.cache
def _watch_torch_optimizers() -> None:
    def check(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        for group in optimizer.param_groups:
            if any(hasattr(parameter, "rlpack_unreduced") for parameter in group["params"]):
                raise CallOrderError(
                    f"{type(optimizer).__name__} would step each rank on its own part of the "
                    "gradient: on several ranks, use rlpack.Optimizer"
                )

    register_optimizer_step_pre_hook(check)
