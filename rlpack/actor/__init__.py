"""Megatron models that score packed batches, and their weights."""

import warnings

# Megatron's warnings about its own defaults, and about libraries that rlpack runs without by design.
warnings.filterwarnings("ignore", ".*(Transformer Engine|Apex).* not installed", module="megatron")
warnings.filterwarnings(
    "ignore", "full scope is deprecated|The .grad attribute of a Tensor", module="megatron"
)
warnings.filterwarnings(
    "ignore", "`load_state_dict` is deprecated|Please use DTensor instead", FutureWarning
)
warnings.filterwarnings(
    "ignore", category=FutureWarning, message=r"`torch\.distributed\..*` is deprecated"
)
