"""Watch a forward pass for what small or untrained weights would hide from a comparison."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

# Parts of the names of torch functions that take row numbers only to address rows.
ADDRESSING = ("index", "getitem", "gather", "scatter", "embedding")


class Watch(TorchFunctionMode):
    """Notes convolutions, and numbers that are computed from `torch.arange(rows)`."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows
        self.saw_convolution = False
        self.saw_row_arithmetic = False
        # The tensors are held so that their ids stay theirs.
        self.row_numbers: dict[int, Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if "conv1d" in name:
            self.saw_convolution = True
        if not isinstance(result, Tensor):
            return result

        counts_rows = name == "arange" and len(result) == self.rows
        if counts_rows or self._reads_row_numbers(name, args):
            self.row_numbers[id(result)] = result
            if result.is_floating_point():
                self.saw_row_arithmetic = True
        return result

    def _reads_row_numbers(self, name: str, args: tuple[Any, ...]) -> bool:
        if any(part in name for part in ADDRESSING):
            args = args[:1]
        return any(id(argument) in self.row_numbers for argument in args)
