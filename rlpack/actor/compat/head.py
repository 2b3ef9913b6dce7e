"""Run a `GPTModel` with another function in place of its LM head."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rlpack.ops.patching import replaced

HeadFunction = Callable[[Tensor, Tensor], Tensor]
"""From hidden states [S, B, H] and the head's weight to a flat tensor."""


def call_with_head(forward: Callable[..., Tensor], gpt: Any, head: HeadFunction) -> Tensor:
    """Call `forward`, which runs `gpt`, and return what `head` made, as the model's own output.

    Newer versions have `output_processor` for this. It passes the output layer by, and with it the
    hooks in which DDP and FSDP wait for that layer's weight. So on 0.16, which lacks it, and
    wherever the layer has hooks, the layer's `forward` is borrowed instead.
    """
    layer = gpt.output_layer

    def weight_or_own(weight: Tensor | None) -> Tensor:
        return layer.weight if weight is None else weight

    def processor(*, hidden_states: Tensor, output_weight: Tensor | None, **_: Any) -> Tensor:
        return head(hidden_states, weight_or_own(output_weight))

    def layer_forward(
        hidden: Tensor, weight: Tensor | None = None, **_: Any
    ) -> tuple[Tensor, None]:
        # The model goes on to swap the first two axes of what it takes for logits.
        return head(hidden, weight_or_own(weight))[None, None], None

    has_hooks = bool(layer._forward_pre_hooks or layer._forward_hooks)
    if _takes_output_processor(type(gpt).forward) and not has_hooks:
        return forward(output_processor=processor)
    with replaced(layer, "forward", layer_forward):
        return forward().flatten()


@functools.cache
def _takes_output_processor(forward: Callable[..., Any]) -> bool:
    return "output_processor" in inspect.signature(forward).parameters
