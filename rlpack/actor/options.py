"""The choices that a Hugging Face config leaves open, checked without loading Megatron."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from rlpack.actor.parallel import Parallel
from rlpack.errors import InputError, UnsupportedError
from rlpack.models.family import Attention, check_config, experts_of, family_of
from rlpack.ops.chunks import ChunkTable
from rlpack.packing.cost import Cost
from rlpack.packing.recipes import FP8_RECIPES, RECIPES
from rlpack.packing.schedule import Packing
from rlpack.packing.spec import Spec

BACKENDS = ("auto", "torch", "te")
HOPPER = 9  # the one generation for which torch has blockwise FP8 products
BLOCKWISE_CUDA = (12, 9)
PLAIN_ROW_MULTIPLE = 16  # the rows of a tensor core's tile


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The keyword arguments of `Actor` and `Critic`."""

    layout: str = "thd"
    """`thd`, or `bshd`, which shares no prefixes."""
    share_prefix: bool = True
    """Compute common prefixes once, where that pays."""
    recipe: str | None = None
    """The alignment. It follows `fp8`. Without that, rows pad to a multiple of 16."""
    max_tokens: int | None = None
    """Padded rows alive on a rank. None: 8,192, or what the longest sample needs."""
    buckets: Sequence[int] = ()
    """Lengths to pad to, for static shapes."""
    dtype: torch.dtype = torch.float32
    """Of weights and activations: fp32 or bf16. Autocast does not change it."""
    parallel: Parallel = Parallel()
    """How the model is split over ranks."""
    fp8: str | None = None
    """The recipe for the layers' matrix products."""
    backend: str = "auto"
    """`te` or `torch`. auto: Transformer Engine where it can run, but not for plain fp32."""
    recompute: bool = False
    """Keep only each layer's input, and run the layer again in the backward pass."""
    head_chunks: ChunkTable | None = None
    """Rows of logits at a time."""
    expert_chunks: ChunkTable | None = None
    """Tokens through a rank's experts at a time."""

    @property
    def uses_te(self) -> bool:
        """Whether the layers are Transformer Engine's."""
        if self.backend != "auto":
            return self.backend == "te"
        # Transformer Engine would compute an fp32 model in TF32.
        is_low_precision = self.dtype != torch.float32 or self.fp8 is not None
        return is_low_precision and _te_can_run()

    def for_model(self, config: Any) -> "ModelOptions":
        """These options, with the back end chosen if the model's family has only one.

        Raises:
            UnsupportedError: They ask for the other.
        """
        if family_of(config).attention is Attention.PLAIN:
            return self
        if self.backend == "te":
            raise UnsupportedError(f"backend='te' is not implemented for {config.model_type}")
        return replace(self, backend="torch") if self.backend == "auto" else self

    def packing(self, config: Any) -> Packing:
        """How a model of this Hugging Face config wants its batches, on this machine's device."""
        parallel = self.parallel
        recipe = self.recipe or self.fp8
        spec = Spec(
            recipe=recipe or "none",
            total_multiple=1 if recipe else PLAIN_ROW_MULTIPLE,
            tp=parallel.tp,
            cp=parallel.cp,
            sequence_parallel=parallel.sequence_parallel,
            buckets=tuple(self.buckets),
        )
        return Packing(
            spec=spec,
            layout=self.layout,
            share_prefix=self.share_prefix,
            max_tokens=self.max_tokens,
            cost=Cost.from_config(config.get_text_config()).on_device(
                torch.cuda.is_available(), parallel.cp
            ),
            trim=experts_of(config) is None,
            pipelined=parallel.pp > 1,
            step_multiple=parallel.pp if parallel.interleaved else 1,
            # Experts exchange tokens, and delayed scaling its history, between such ranks.
            lockstep=parallel.ep > 1 or self.fp8 == "delayed",
        )

    def check(self, config: Any, on_device: bool = True) -> None:
        """Refuse what cannot run.

        Args:
            config: The model's Hugging Face config.
            on_device: Whether this machine is like the one that will run the model.

        Raises:
            InputError: An option is unknown, or the layout does not divide the model.
            UnsupportedError: rlpack lacks a feature of the model, or the device lacks the recipe.
        """
        check_config(config)
        self._check_layout(config)
        if self.dtype not in (torch.float32, torch.bfloat16):
            raise InputError(f"dtype must be torch.float32 or torch.bfloat16, got {self.dtype}")
        if self.backend not in BACKENDS:
            raise InputError(f"unknown backend {self.backend!r}; choose from {', '.join(BACKENDS)}")
        if self.fp8 not in (None, *FP8_RECIPES):
            raise InputError(
                f"unknown fp8 recipe {self.fp8!r}; choose from {', '.join(FP8_RECIPES)}"
            )
        self.packing(config)
        chosen = self.for_model(config)
        if on_device:
            chosen._check_backend()
        if on_device and self.fp8 and torch.cuda.is_available():
            chosen._check_gpu(self.fp8)

    def _check_layout(self, config: Any) -> None:
        parallel = self.parallel
        experts = experts_of(config)
        family = family_of(config)
        config = config.get_text_config()
        stages = "pp * vpp" if parallel.interleaved else "pp"
        splits = [
            ("tp", parallel.tp, "num_attention_heads", config.num_attention_heads),
            ("tp", parallel.tp, "num_key_value_heads", config.num_key_value_heads),
            (stages, parallel.pp * parallel.vpp, "num_hidden_layers", config.num_hidden_layers),
        ]
        if family.has_delta_net:  # under context parallelism too, a rank has some of its heads
            for name in "linear_num_key_heads", "linear_num_value_heads":
                splits.append(("tp * cp", parallel.tp * parallel.cp, name, getattr(config, name)))
        if experts is None or experts.dense_layers:
            splits.append(("tp", parallel.tp, "intermediate_size", config.intermediate_size))
        if experts is not None:
            splits.append(("tp", parallel.tp, "shared expert's width", experts.shared_width))
            splits.append(("tp", parallel.tp, "moe_intermediate_size", experts.width))
            splits.append(("ep", parallel.ep, "num_experts", experts.count))
        for axis, ways, name, size in splits:
            if size % ways:
                raise InputError(f"{axis}={ways} does not divide the model's {name}={size}")

        if experts is None and parallel.ep > 1:
            raise InputError(
                f"ep={parallel.ep} needs a mixture of experts, but {config.model_type} is dense"
            )
        if experts is not None and parallel.tp > 1 and not parallel.sequence_parallel:
            raise InputError("a mixture of experts needs sequence_parallel when tp > 1")

    def _check_backend(self) -> None:
        if self.backend == "te" and not _te_can_run():
            raise UnsupportedError(
                "backend='te' needs a GPU and Transformer Engine, which is rlpack's extra `te`"
            )
        if self.fp8 not in (None, "blockwise") and not self.uses_te:
            raise UnsupportedError(
                f"fp8={self.fp8!r} needs a GPU and Transformer Engine; "
                "the torch back end has blockwise"
            )
        if self.fp8 and self.uses_te and self.expert_chunks:
            raise UnsupportedError(
                "expert_chunks is not implemented with Transformer Engine's FP8: use recompute"
            )

    def _check_gpu(self, recipe: str) -> None:
        major, minor = torch.cuda.get_device_capability()
        if self.uses_te:
            least = RECIPES[recipe].capability
            fits = (major, minor) >= least
            wanted = f"{least[0]}.{least[1]} or more"
        else:
            fits = major == HOPPER
            wanted = f"{HOPPER}.0 on the torch back end"
        if not fits:
            raise UnsupportedError(
                f"fp8={recipe!r} needs compute capability {wanted}; this GPU has {major}.{minor}"
            )
        cuda = tuple(int(number) for number in (torch.version.cuda or "0").split("."))
        if recipe == "blockwise" and cuda < BLOCKWISE_CUDA:
            raise UnsupportedError(
                f"fp8='blockwise' needs CUDA 12.9 or later; this torch has {torch.version.cuda}"
            )


def _te_can_run() -> bool:
    return torch.cuda.is_available() and importlib.util.find_spec("transformer_engine") is not None
