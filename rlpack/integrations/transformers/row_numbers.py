"""For an attention layer that takes its tokens' positions to be `torch.arange(rows)`."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlpack.errors import UnsupportedError


class TruePositions(TorchFunctionMode):
    """Within this, `torch.arange(rows)` gives each row's place in its sample."""

    def __init__(self, positions: Tensor) -> None:
        super().__init__()
        self._positions = positions

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not torch.arange or len(args) > 1:
            return result
        if len(result) != len(self._positions):
            # In a batch with just that many rows, it would be mistaken for them.
            raise UnsupportedError("a layer that counts its rows also counts something else")
        return self._positions.to(result.device, result.dtype)
