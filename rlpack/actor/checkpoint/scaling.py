"""The history behind Transformer Engine's delayed FP8 scaling, as plain tensors.

Transformer Engine's own form of it is a pickle, which a checkpoint must not make us load.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron.core.fp8_utils import get_fp8_recipe
from safetensors.torch import load_file
from torch import Tensor

from rlpack.actor.attention import keeps_amax_history

DIRECTIONS = ("scaling_fwd", "scaling_bwd")
TENSORS = ("scale", "amax_history")


def file_name(rank: int) -> str:
    """Where a rank stores its history."""
    return f"scaling_{rank}.safetensors"


def history(chunks: Sequence[Any]) -> dict[str, Tensor]:
    """This rank's history. Ranks reduce theirs, so one copy of each module's is enough."""
    groups = chunks[0].pg_collection
    if groups.tp.rank() > 0 or groups.expt_dp.rank() > 0:
        return {}
    tensors = {}
    for name, module in _fp8_modules(chunks):
        for direction in DIRECTIONS:
            if direction not in module.fp8_meta:  # it has not run yet
                continue
            for tensor in TENSORS:
                values = getattr(module.fp8_meta[direction], tensor)
                tensors[f"{name}/{direction}/{tensor}"] = values.contiguous()
    return tensors


def restore(chunks: Sequence[Any], files: Sequence[Path]) -> None:
    """Give each module its history. Experts that are now grouped otherwise start a new one."""
    stored: dict[str, Tensor] = {}
    for file in files:
        stored.update(load_file(file))
    for name, module in _fp8_modules(chunks):
        if f"{name}/{DIRECTIONS[0]}/{TENSORS[0]}" not in stored:
            continue
        # A module makes room for its history at its first call, unless it is done here.
        recipe = get_fp8_recipe(chunks[0].config)
        module.fp8_meta["recipe"] = recipe
        module.fp8_meta["num_gemms"] = getattr(module, "num_gemms", 1)
        module.init_fp8_meta_tensors(recipe)
        for direction in DIRECTIONS:
            for tensor in TENSORS:
                values = getattr(module.fp8_meta[direction], tensor)
                values.copy_(stored[f"{name}/{direction}/{tensor}"])


def _fp8_modules(chunks: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each module that has a history, under a name that does not depend on the pipeline."""
    if not keeps_amax_history(chunks[0].config):
        return
    for gpt in chunks:
        for layer in gpt.decoder.layers:
            for name, module in layer.named_modules():
                if not hasattr(module, "fp8_meta"):
                    continue
                if name.startswith("mlp.experts."):
                    experts = layer.mlp.local_expert_indices
                    name = f"{name}/{experts[0]}-{experts[-1]}"
                yield f"{layer.layer_number - 1}/{name}", module
