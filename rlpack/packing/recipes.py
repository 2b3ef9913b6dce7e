"""The low-precision recipes: the one table of their names and of what each needs."""

from typing import NamedTuple


class Recipe(NamedTuple):
    """What a recipe asks of a micro-batch, and of a GPU."""

    product_rows: int
    """The rows of a matrix product must divide by this."""
    shard_rows: int
    """So must the rows of a sequence-parallel shard."""
    capability: tuple[int, int]
    """The least compute capability on which Transformer Engine runs it."""
    whole_tensor_scale: bool = False
    """Whether one scale covers a whole tensor."""


RECIPES = {
    "none": Recipe(1, 1, (8, 0)),
    "delayed": Recipe(16, 8, (8, 9), whole_tensor_scale=True),
    "tensorwise": Recipe(16, 8, (8, 9), whole_tensor_scale=True),
    "blockwise": Recipe(16, 128, (9, 0)),
    "mxfp8": Recipe(32, 32, (10, 0)),
    "nvfp4": Recipe(128, 128, (10, 0)),
}
FP8_RECIPES = tuple(name for name in RECIPES if name != "none")
