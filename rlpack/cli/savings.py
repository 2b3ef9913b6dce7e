"""Counting the rows and the operations that packing and shared prefixes would save."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlpack.cli.rollouts import Sample
from rlpack.models.hub import read_config
from rlpack.packing.cost import Cost
from rlpack.packing.layer_work import LayerWork
from rlpack.packing.planner import Plan
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.schedule import Packing, Schedule, schedule
from rlpack.packing.spec import Spec

DEFAULT_HEAD_SHARE = 0.18  # of a token's linear work, in Qwen3-1.7B


@dataclass(frozen=True)
class ModelShape:
    """What a model's operations depend on. The defaults are Qwen3-1.7B's.

    Attributes:
        cost: A layer's cost.
        head: The head's work for a token, in units of all the layers' linear work for one.
    """

    cost: Cost = Cost()
    head: float = DEFAULT_HEAD_SHARE / (1 - DEFAULT_HEAD_SHARE)

    @classmethod
    def of(cls, folder: Path) -> "ModelShape":
        """Read the shape from a Hugging Face folder's config."""
        config = read_config(folder).get_text_config()
        linear_work = LayerWork.from_config(config).token * config.num_hidden_layers
        head_work = config.vocab_size * config.hidden_size
        return cls(Cost.from_config(config), head_work / linear_work)


@dataclass(frozen=True)
class Savings:
    """Two plans for one mini-batch.

    Attributes:
        packed: With samples laid end to end.
        shared: With each common prefix stored once as well.
        speed_up: The operations of the first with full logits, over those of the second with
            logits only for the tokens that are trained on.
    """

    packed: Plan
    shared: Schedule
    speed_up: float


def count_savings(
    samples: Sequence[Sample], shape: ModelShape, spec: Spec, max_tokens: int | None, dp: int
) -> Savings:
    """Schedule the samples both ways, as the actor would on a GPU.

    Args:
        samples: One mini-batch.
        shape: The model's.
        spec: The alignment.
        max_tokens: The rows of a micro-batch, or None for the actor's default.
        dp: The number of data-parallel ranks.
    """
    tokens = np.concatenate([sample.tokens for sample in samples])
    lengths = np.array([len(sample.tokens) for sample in samples])
    trained_count = sum(int(sample.trained.sum()) for sample in samples)

    cost = shape.cost.on_device(is_gpu=True, cp=spec.cp)
    packing = Packing(spec=spec, max_tokens=max_tokens, cost=cost)
    packed = schedule(PrefixTree.unshared(lengths), packing, dp, training=True).summary
    shared = schedule(PrefixTree.of(tokens, lengths, cost), packing, dp, training=True)

    packed_work = sum(packed.costs) + shape.head * len(tokens)
    shared_work = sum(shared.summary.costs) + shape.head * trained_count
    return Savings(packed, shared, packed_work / shared_work)
