"""rlpack's recurrent layers in a transformers model, in place only for the length of a call.

transformers has no registry for these, as it has for attention. But its hybrids all reach their
kernels through a few functions of the same names, and those are what rlpack replaces.

A call's `Mixing` travels down to the decoder's layers as a keyword argument. So gradient
checkpointing keeps it, and hands it to a layer again in the backward pass.
"""

import contextlib
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer

from rlpack.ops.patching import replaced
from rlpack.ops.recurrence import Recurrence

KEYWORD = "rlpack_mixing"

SEAMS = {
    "causal_conv1d_fn": "convolve",
    "chunk_gated_delta_rule": "gated_delta",
    "torch_chunk_gated_delta_rule": "gated_delta",
    "mamba2_chunk_scan": "state_space",
    "mamba2_split_conv1d_scan_combined": "decline",
    "apply_mask_to_padding_states": "leave_unmasked",
}
"""The functions by their names in transformers, and the method of `_Kernels` for each."""

Report = Callable[[nn.Module, dict[str, Any]], None]
"""Is told of each call of a kernel: the layer, and the arguments that rlpack does not read."""


class Mixing:
    """What one call of a model does in its recurrent layers. FSDP would copy a dataclass."""

    def __init__(self, recurrence: Recurrence, report: Report | None = None) -> None:
        self.recurrence = recurrence
        self.report = report
        self.was_used = False
        self.scans = 0
        """How many recurrences it has computed."""
        self.open_layers: list[contextlib.ExitStack] = []
        """What to put back as each ends. One layer may hold another."""


def follow_keyword(lm: nn.Module) -> bool:
    """Make the layers that have a recurrence obey `KEYWORD`. Returns whether there is any."""
    found = False
    for layer in lm.modules():
        if not isinstance(layer, GradientCheckpointingLayer):
            continue
        mixers = [module for module in layer.modules() if _owners_of_seams(module)]
        found = found or bool(mixers)
        if mixers and _exit not in layer._forward_hooks.values():
            layer.register_forward_pre_hook(_enter, with_kwargs=True)
            layer.register_forward_hook(_exit, with_kwargs=True, always_call=True)
    return found


def _owners_of_seams(module: nn.Module) -> list[Any]:
    """For a module with a convolution: its file, and itself, if they hold any of the functions.

    Older releases of transformers keep the functions on the module.
    """
    if not any(isinstance(child, nn.Conv1d) for child in module.children()):
        return []
    files = [sys.modules[kind.__module__] for kind in type(module).__mro__]
    return [owner for owner in (module, *files) if SEAMS.keys() & vars(owner).keys()]


@contextlib.contextmanager
def _replacing_kernels(layer: nn.Module, mixing: Mixing) -> Iterator[None]:
    kernels = _Kernels(layer, mixing)
    with contextlib.ExitStack() as stack:
        for module in layer.modules():
            for owner in _owners_of_seams(module):
                for name in SEAMS.keys() & vars(owner).keys():
                    # What a kernel does on the host differs with each batch.
                    kernel = torch.compiler.disable(getattr(kernels, SEAMS[name]))
                    stack.enter_context(replaced(owner, name, kernel))
        yield


def _enter(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    mixing = kwargs.get(KEYWORD)
    if mixing is None:
        return
    mixing.was_used = True
    stack = contextlib.ExitStack()
    mixing.open_layers.append(stack)
    stack.enter_context(_replacing_kernels(layer, mixing))
    if not layer.gradient_checkpointing:
        return

    # Newer releases of transformers repeat only the layer's `forward`, without its hooks.
    checkpoint = layer._gradient_checkpointing_func

    def with_kernels(forward: Callable[..., Any], *inputs: Any) -> Any:
        return checkpoint(_replacing_kernels(layer, mixing)(forward), *inputs)

    stack.enter_context(replaced(layer, "_gradient_checkpointing_func", with_kernels))


def _exit(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
    if KEYWORD in kwargs:
        kwargs[KEYWORD].open_layers.pop().close()


class _Kernels:
    """The functions for one call of a layer, with transformers' arguments and a batch of one."""

    def __init__(self, layer: nn.Module, mixing: Mixing) -> None:
        self._layer = layer
        self._mixing = mixing
        self._recurrence = mixing.recurrence
        self._calls = itertools.count()

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **options: Any,
    ) -> Tensor:
        """x and the result are [1, channels, rows]."""
        out = self._recurrence.convolve(self._name(options), x[0].T, weight, bias, dilation)
        if activation is not None:
            out = ACT2FN[activation](out)
        return out.T[None]

    def gated_delta(
        self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, None]:
        if not options.get("use_qk_l2norm_in_kernel"):
            raise NotImplementedError("a gated delta rule whose keys are not normalised")
        self._mixing.scans += 1
        operands = (x[0] for x in (query, key, value, g, beta))
        return self._recurrence.gated_delta(self._name(options), *operands)[None], None

    def state_space(
        self,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        *,
        D: Tensor,
        dt_bias: Tensor,
        dt_softplus: bool,
        dt_limit: tuple[float, float] = (0.0, torch.inf),
        **options: Any,
    ) -> Tensor:
        """The letters are those of Mamba 2's paper."""
        self._mixing.scans += 1
        steps = dt[0].float() + dt_bias
        if dt_softplus:
            steps = softplus(steps)
        steps = steps.clamp(*dt_limit)
        value = (x[0] * steps[..., None]).to(x.dtype)
        out = self._recurrence.state_space(self._name(options), C[0], B[0], value, A * steps)
        return (out + D[:, None] * x[0])[None]

    def decline(self, *args: Any, **options: Any) -> None:
        """In place of a kernel for a whole layer. The layer then calls the separate ones."""

    def leave_unmasked(self, hidden: Tensor, mask: Tensor | None) -> Tensor:
        """No sample reads a padding row. And the mask may hold weights for a router's loss."""
        return hidden

    def _name(self, options: dict[str, Any]) -> Hashable:
        """The name of this call's state."""
        if self._mixing.report is not None:
            self._mixing.report(self._layer, options)
        return self._layer, next(self._calls)
