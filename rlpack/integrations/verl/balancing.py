"""Order a step's batch so that each rank's mini-batches hold whole trees of equal cost.

verl's trainer gives each rank a consecutive range of the batch, which the rank cuts into
consecutive mini-batches. The samples stay in verl's queue: only their keys are reordered.
"""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import transfer_queue
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.seqlen_balancing import log_seqlen_unbalance

from rlpack.integrations.notices import say
from rlpack.integrations.transformers.checking import cost_of
from rlpack.integrations.verl.batches import FELL_BACK
from rlpack.integrations.verl.calls import named_arguments
from rlpack.integrations.verl.losses import needs_only_advantages
from rlpack.integrations.verl.samples import Samples
from rlpack.packing.arrays import Ints
from rlpack.packing.cost import ALWAYS_SHARE
from rlpack.packing.pieces import Piece
from rlpack.packing.planning.cells import equal_parts
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.schedule import Packing


def balance_batch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """verl's `_balance_batch`, which also pads the batch, and then rlpack's order."""
    call = named_arguments(original, args, kwargs)
    batch = original(*args, **kwargs)
    balancer = _balancer_of(call.self)
    samples = _read(batch, "input_ids", "loss_mask")
    lengths = samples.ragged.lengths
    distinct = lengths.sum() - PrefixTree.of(samples.ids, lengths, ALWAYS_SHARE).common.sum()
    call.metrics["rlpack/limit"] = float(lengths.sum() / distinct)
    if balancer.workers_share:
        ranks = balancer.reorder(call.self, batch, samples)
        call.metrics.update(log_seqlen_unbalance(lengths.tolist(), ranks, call.logging_prefix))
    return batch


def update_actor(
    skip_samples: bool, original: Callable[..., Any], trainer: Any, batch: Any, metrics: Any
) -> Any:
    """verl's `_update_actor`. The advantages are known by now, and with them what is skipped."""
    balancer = _balancer_of(trainer)
    actor_config = trainer.config.actor_rollout_ref.actor
    is_distilling = getattr(trainer, "distillation_config", None) is not None
    skips = skip_samples and needs_only_advantages(actor_config) and not is_distilling
    if balancer.workers_share and skips:
        samples = _read(batch, "input_ids", "loss_mask", "advantages")
        balancer.reorder(trainer, batch, samples.with_advantage())
    batch = original(trainer, batch, metrics)
    balancer.workers_share = metrics.get(f"actor/{FELL_BACK}", 1) < 1
    return batch


class _Balancer:
    """What is kept for one trainer."""

    def __init__(self, config: Any) -> None:
        self._cost = cost_of(omega_conf_to_dataclass(config.model).hf_config)
        self.workers_share = True
        """If they did not in the latest update, verl's own balance by tokens is the better one."""
        if config.actor.shuffle:
            say("actor.shuffle=True mixes each rank's groups over its mini-batches: less is shared")

    def reorder(self, trainer: Any, batch: Any, samples: Samples) -> list[list[int]]:
        """Returns each rank's samples, by their places before."""
        tree = samples.batch(Packing(cost=self._cost)).tree(samples.wanted)
        forest = Piece.whole(tree.lengths, tree.order, tree.common)
        place_of_sample = tree.order.argsort()
        ranks: list[list[int]] = [[] for _ in range(_dp_size(trainer))]
        for members in _mini_batches(trainer.config.actor_rollout_ref, batch, len(ranks)):
            part = forest.select(np.sort(place_of_sample[members]))
            own_tree = PrefixTree(part.lengths, np.arange(len(members)), part.common)
            for rank, cell in zip(
                ranks, equal_parts(own_tree, len(ranks), self._cost), strict=True
            ):
                rank += part.samples[cell].tolist()
        batch.reorder([sample for rank in ranks for sample in rank])
        return ranks


_balancers: weakref.WeakKeyDictionary[Any, _Balancer] = weakref.WeakKeyDictionary()


def _balancer_of(trainer: Any) -> _Balancer:
    if trainer not in _balancers:
        _balancers[trainer] = _Balancer(trainer.config.actor_rollout_ref)
    return _balancers[trainer]


def _read(batch: Any, *fields: str) -> Samples:
    data = transfer_queue.kv_batch_get(
        keys=batch.keys, partition_id=batch.partition_id, select_fields=list(fields)
    )
    return Samples.of(data)


def _dp_size(trainer: Any) -> int:
    workers = trainer.actor_rollout_wg._dispatch_info["actor"]
    # Plain ranks in verl 0.9.
    return 1 + max(getattr(worker, "dp_rank", worker) for worker in workers)


def _mini_batches(config: Any, batch: Any, dp: int) -> list[Ints]:
    """Whole groups, drawn by chance and never by content, with equal shares of verl's padding."""
    size = config.actor.ppo_mini_batch_size * config.rollout.n
    count = len(batch) // size
    if len(batch) % size or size % dp:  # verl updates no actor on such a batch
        count = 1
    is_padding = np.array([tag.get("is_padding", False) for tag in batch.tags])
    # A key starts with its prompt's random id.
    by_key = np.argsort(batch.keys)
    real = np.array_split(by_key[~is_padding[by_key]], count)
    # The first ones are longer there, so the last ones must be here.
    padding = np.array_split(by_key[is_padding[by_key]], count)[::-1]
    return [np.concatenate(parts) for parts in zip(real, padding, strict=True)]
