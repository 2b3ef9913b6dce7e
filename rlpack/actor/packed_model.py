"""What an actor and a critic have in common: a Megatron model, its weights and its gradient."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlpack.actor import export, mapping
from rlpack.actor.constants import Constants
from rlpack.actor.gradients import Gradients, refuse_other_optimizers
from rlpack.actor.last_layer import rows_to_compute
from rlpack.actor.model import build_chunks
from rlpack.actor.moe import RouterBalance
from rlpack.actor.options import ModelOptions
from rlpack.actor.parallel import current_device, join
from rlpack.actor.passes import Pass
from rlpack.errors import CallOrderError, ModelFileError, UnsupportedError
from rlpack.models import hub, saving
from rlpack.models.family import family_of
from rlpack.models.layout import Layout
from rlpack.ops.objective import Objective
from rlpack.ops.scoring import OwnTargets, Scores
from rlpack.packing.batch import Work
from rlpack.packing.planner import Plan
from rlpack.packing.request import Request

# A file holds about half of this.
SAVE_BUCKET_BYTES = 4 * 2**30


class PackedModel(nn.Module):
    """This rank's part of a Megatron model that takes packed batches.

    Args:
        config: A Hugging Face config. The weights wait for `load_weights`.
        **options: The fields of `ModelOptions`.

    Raises:
        InputError: An option is unknown, or the layout does not fit the model or the ranks.
        UnsupportedError: rlpack lacks a feature of the model, or the device lacks the recipe.
    """

    outputs: ClassVar[int]
    """How many numbers the head gives for a token."""
    has_value_head: ClassVar[bool]

    def __init__(self, config: Any, **options: Any) -> None:
        super().__init__()
        self.config = config
        self.options = ModelOptions(**options)
        self.options.check(config)
        self.options = self.options.for_model(config)
        self.packing = self.options.packing(config)
        self.family = family_of(config)
        self.folder: Path | None = None
        """Where the model's tokenizer lies."""
        self.last_plan: Plan | None = None
        """How the last mini-batch was laid out."""
        self.on_new_weights: Callable[[], None] | None = None
        """How an optimizer learns that weights were loaded."""

        join(self.options.parallel)
        self.chunks = build_chunks(config, self.options, self.has_value_head)
        self.stages = nn.ModuleList(self.chunks)
        self.constants = Constants(config, self.chunks)
        self.routers = RouterBalance(self.chunks) if self.family.experts else None
        self.gradient_sums = Gradients(self.parameters())
        if dist.get_world_size() > 1:
            refuse_other_optimizers(self.parameters())
        self.register_load_state_dict_post_hook(lambda model, _: model._announce_new_weights())

    @classmethod
    def from_pretrained(cls, name_or_folder: str | Path, **options: Any) -> Self:
        """Load a Hugging Face checkpoint. It needs no launcher and no set-up call.

        Args:
            name_or_folder: A folder, or a model on the hub.
            **options: The fields of `ModelOptions`.

        Raises:
            ModelFileError: The model is missing, damaged, or at odds with its config.
        """
        folder = hub.model_folder(name_or_folder)
        config, weights = hub.open_model(folder)
        model = cls(config, **options)
        model.fill_weights(weights)
        model.folder = folder
        return model

    @property
    def model(self) -> Any:
        """This rank's Megatron GPTModel; the first chunk, in an interleaved pipeline."""
        return self.chunks[0]

    def layouts(self) -> dict[nn.Parameter, Layout]:
        """Which Hugging Face tensors each of this rank's parameters holds."""
        return mapping.layouts(self.chunks, self.family.names)

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Take whole tensors under Hugging Face names. An `Optimizer` goes on from them.

        Raises:
            ModelFileError: A tensor is missing or does not fit. Nothing has changed then.
        """
        names = self.family.names
        is_tied = self.model.share_embeddings_and_output_weights
        has_both = is_tied and names.lm_head in weights and names.embedding in weights
        if has_both and not torch.equal(weights[names.lm_head], weights[names.embedding]):
            raise ModelFileError(
                f"this model's embeddings are tied, but {names.lm_head} differs from them: "
                "build it with tie_word_embeddings=False"
            )
        for shard in self._shards_to_load(weights):
            mapping.own_part(shard, weights)
        self.fill_weights(weights)

    def fill_weights(self, weights: Mapping[str, Tensor]) -> None:
        """`load_weights` without its first look at every tensor, for a model with none to lose."""
        self.constants.fill(weights)
        for shard in self._shards_to_load(weights):
            mapping.fill(shard, weights)
        self._announce_new_weights()

    def export(
        self,
        format: str | None = None,
        *,
        dtype: torch.dtype | None = None,
        bucket_bytes: int = export.BUCKET_BYTES,
    ) -> Iterator[export.Bucket]:
        """Stream copies of the weights under Hugging Face names.

        Every rank must iterate, and gets them all, except for those of a vision encoder.

        Args:
            format: One of `rlpack.quant`, for the layers' matrices.
            dtype: For all that is not quantised. None keeps the model's.
            bucket_bytes: Bounds the extra memory, unless one tensor exceeds a quarter of it.

        Raises:
            InputError: A weight is not finite, or has a shape that the format cannot hold.
        """
        yield from export.buckets(mapping.shards(self.layouts()), format, dtype, bucket_bytes)
        if self.constants.biases:
            biases = self.constants.biases.items()
            yield {name: bias.to(current_device(), copy=True) for name, bias in biases}

    def save_pretrained(
        self, folder: str | Path, format: str | None = None, *, dtype: torch.dtype | None = None
    ) -> None:
        """Write a Hugging Face folder, with the model's tokenizer. Every rank must call it.

        Args:
            folder: An earlier model in it is replaced once the new one is whole.
            format: `fp8_block`, `fp8_block_ct`, `mxfp8`, `mxfp4` or `nvfp4`.
            dtype: For all that is not quantised. None keeps the model's.

        Raises:
            OSError: The folder cannot be written. All ranks raise it.
        """
        dtype = dtype or self.options.dtype
        stored = None if format is None else saving.folder_format(format)
        buckets = self.export(
            None if stored is None else stored.weights, dtype=dtype, bucket_bytes=SAVE_BUCKET_BYTES
        )
        if self.constants.encoder:
            buckets = itertools.chain(buckets, [export.Bucket(self.constants.encoder)])
        failure: list[OSError | None] = [None]
        if dist.get_rank() == 0:
            try:
                saving.save_model(Path(folder), buckets, self.config, dtype, stored, self.folder)
            except OSError as error:
                failure[0] = error
        for _ in buckets:  # the other ranks, and the first if it failed, join every collective
            pass
        dist.broadcast_object_list(failure)
        if failure[0] is not None:
            raise failure[0]

    def gradients(self) -> dict[str, Tensor]:
        """fp32 gradients under Hugging Face names. The `Optimizer` has their sum over ranks."""
        shards = mapping.shards(self.layouts(), self.gradient_sums.total)
        gradients = {}
        for bucket in export.buckets(shards, check_finite=False):
            gradients.update(bucket)
        return cast(dict[str, Tensor], gradients)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradient, with or without an `Optimizer`."""
        super().zero_grad(set_to_none)
        self.gradient_sums.clear()

    def check_parameters(self) -> None:
        """Raise a `CallOrderError` after a cast or a swap, which Megatron would not follow."""
        parameters = list(self.parameters())
        if not self.gradient_sums.covers(parameters):
            raise CallOrderError("the model's parameters were replaced: use load_weights")
        for parameter in parameters:
            if parameter.dtype != self.options.dtype:
                raise CallOrderError(
                    f"the model was built in {self.options.dtype} and cast to {parameter.dtype}: "
                    "pass dtype= when you build it"
                )

    def run(
        self, work: Work, objective: Objective | None = None, router_loss: float = 0.0
    ) -> Scores:
        """Run this rank's share of a mini-batch, and with an objective add its gradient.

        Every rank must call it. No result travels between ranks.

        Args:
            work: This data-parallel rank's steps.
            objective: The loss. It is trusted to have the form that it declares.
            router_loss: The weight of a mixture of experts' load-balancing loss.

        Returns:
            This rank's own results, with tokens numbered as in `work.batch`.
        """
        self.check_parameters()
        if objective is None:
            scores = self._run(work.forward_only(), None)
            self.gradient_sums.sum_backward_of(scores.values)
            return scores

        if torch.is_inference_mode_enabled():
            raise CallOrderError("a backward pass cannot run within torch.inference_mode()")
        with contextlib.ExitStack() as stack:
            if router_loss:
                counts = self._count_choices(work)
                stack.enter_context(self._routers().balancing(counts, router_loss))
            stack.enter_context(self.gradient_sums.summing())
            return self._run(work, objective)

    def _run(self, work: Work, objective: Objective | None) -> Scores:
        packing = self.packing
        # Context-parallel ranks would trim differently, and then meet in different collectives.
        may_vary = packing.spec.cp == 1 and not packing.spec.buckets
        last_rows = None
        if packing.trim and packing.layout == "thd" and may_vary:
            parallel = self.options.parallel
            shards = parallel.tp if parallel.sequence_parallel else 1
            last_rows = partial(rows_to_compute, shards=shards, fp8=self.options.fp8)
        return Pass(self.chunks, work, self._score, self.outputs, objective, last_rows).run()

    def _score(
        self, hidden: Tensor, weight: Tensor, own: OwnTargets, objective: Objective | None
    ) -> Scores:
        raise NotImplementedError

    def _routers(self) -> RouterBalance:
        if self.routers is None:
            raise UnsupportedError(f"{self.config.model_type} is dense: it has no routers")
        return self.routers

    def _count_choices(self, work: Work) -> Tensor:
        nothing_wanted = Request(np.zeros_like(work.request.wanted))
        return self._routers().count(lambda: self.run(replace(work, request=nothing_wanted)))

    def _shards_to_load(self, weights: Mapping[str, Tensor]) -> Iterator[mapping.Shard]:
        value_head = self.family.names.value_head
        value_bias = value_head.replace(".weight", ".bias")
        if self.has_value_head and value_bias in weights and weights[value_bias].any():
            raise ModelFileError(f"the checkpoint has {value_bias}, which rlpack's critic lacks")
        for shard in mapping.shards(self.layouts()):
            # A language model's checkpoint has no value head, which then stays as it is.
            if shard.name != value_head or value_head in weights:
                yield shard

    def _announce_new_weights(self) -> None:
        if self.on_new_weights is not None:
            self.on_new_weights()
