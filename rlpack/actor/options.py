"""The choices that a Hugging Face config leaves open, checked without loading Megatron."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from rlpack.actor import families
from rlpack.actor.parallel import Parallel
from rlpack.ops.chunks import ChunkTable
from rlpack.packing.batch import Packing
from rlpack.packing.cost import Cost
from rlpack.packing.spec import Spec

CPU_ROWS = 4096  # a CPU is no faster with more
# recipe: the compute capability that Transformer Engine needs for it
CAPABILITY = {
    "delayed": (8, 9),
    "tensorwise": (8, 9),
    "blockwise": (9, 0),
    "mxfp8": (10, 0),
    "nvfp4": (10, 0),
}


@dataclass(frozen=True, kw_only=True)
class Build:
    layout: str = "thd"
    share_prefix: bool = True
    recipe: str | None = None
    """The alignment. It follows `fp8`, and is blockwise without it."""
    max_tokens: int | None = None
    """Padded rows of a micro-batch on a rank. None: 8,192, or as many as the longest sample needs."""
    buckets: Sequence[int] = ()
    dtype: torch.dtype = torch.float32
    parallel: Parallel = Parallel()
    fp8: str | None = None
    """The recipe for the layers' matrix products."""
    backend: str = "auto"
    """`te` or `torch`. auto: Transformer Engine where it can run, except in plain fp32, which it would make TF32."""
    recompute: bool = False
    """Keep only each layer's input, and run the layer again in the backward pass."""
    head_chunks: ChunkTable | None = None
    expert_chunks: ChunkTable | None = None

    @property
    def uses_te(self) -> bool:
        low_precision = self.dtype != torch.float32 or self.fp8 is not None
        return self.backend == "te" or (self.backend == "auto" and low_precision and _te_can_run())

    def packing(self, hf: Any) -> Packing:
        tp, cp, sequence_parallel = (
            self.parallel.tp,
            self.parallel.cp,
            self.parallel.sequence_parallel,
        )
        recipe = self.recipe or self.fp8 or "blockwise"
        spec = Spec(
            recipe=recipe,
            tp=tp,
            cp=cp,
            sequence_parallel=sequence_parallel,
            buckets=tuple(self.buckets),
        )
        return Packing(
            spec=spec,
            layout=self.layout,
            share_prefix=self.share_prefix,
            max_tokens=self.max_tokens,
            cost=replace(
                Cost.from_config(hf), enough=None if torch.cuda.is_available() else CPU_ROWS
            ),
        )

    def check(self, hf: Any, on_device: bool = True) -> None:
        """Refuse what cannot run. `on_device` says that this machine is like the one that will run it."""
        families.check_config(hf, self.parallel)
        if self.dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"dtype must be torch.float32 or torch.bfloat16, got {self.dtype}")
        if self.backend not in ("auto", "te", "torch"):
            raise ValueError(f"unknown backend {self.backend!r}; choose from auto, te, torch")
        if self.fp8 not in (None, *CAPABILITY):
            raise ValueError(
                f"unknown fp8 recipe {self.fp8!r}; choose from {', '.join(CAPABILITY)}"
            )
        self.packing(hf)
        if on_device:
            self._check_device()

    def _check_device(self) -> None:
        if self.backend == "te" and not _te_can_run():
            raise ValueError(
                "backend='te' needs a GPU and Transformer Engine, which is rlpack's extra `te`"
            )
        if self.fp8 is None:
            return
        if not self.uses_te and self.fp8 != "blockwise":
            raise ValueError(
                f"fp8={self.fp8!r} needs a GPU and Transformer Engine; the torch back end has blockwise"
            )
        if self.uses_te and self.expert_chunks:
            raise ValueError(
                "expert_chunks is not implemented with Transformer Engine's FP8: use recompute"
            )
        if torch.cuda.is_available():
            has, needs = torch.cuda.get_device_capability(), CAPABILITY[self.fp8]
            if has < needs or (not self.uses_te and has[0] != 9):
                wanted = (
                    f"{needs[0]}.{needs[1]} or more"
                    if self.uses_te
                    else "9.0 on the torch back end"
                )
                raise ValueError(
                    f"fp8={self.fp8!r} needs compute capability {wanted}; this GPU has {has[0]}.{has[1]}"
                )
            if self.fp8 == "blockwise" and tuple(
                map(int, (torch.version.cuda or "0").split("."))
            ) < (12, 9):
                raise ValueError(
                    f"fp8='blockwise' needs CUDA 12.9 or later; this torch has {torch.version.cuda}"
                )


def _te_can_run() -> bool:
    return torch.cuda.is_available() and importlib.util.find_spec("transformer_engine") is not None
