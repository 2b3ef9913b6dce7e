"""rlpack's planner behind the signature of verl's `rearrange_micro_batches`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rlpack.actor.parallel import current_device
from rlpack.errors import InputError
from rlpack.integrations.verl.calls import named_arguments
from rlpack.integrations.verl.choice import current_choice
from rlpack.packing.pieces import Piece
from rlpack.packing.planner import plan
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.ragged import Ragged
from rlpack.packing.spec import Spec, round_up


def rearrange_micro_batches(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """As in verl, the budget counts tokens, no micro-batch is empty, and ranks agree on a number.

    Raises:
        InputError: A sample exceeds the budget, or a rank has too few samples. All ranks raise.
    """
    from verl.utils.tensordict_utils import index_select_tensor_dict

    call = named_arguments(original, args, kwargs)
    if call.force_group_size > 1:
        return original(*args, **kwargs)

    ids = call.batch["input_ids"]
    ragged = Ragged.of(ids, None if ids.is_nested else call.batch["attention_mask"])
    longest = int(ragged.lengths.max())
    budget = int(call.max_token_len)
    samples: Any = ragged.lengths
    choice = current_choice.get()
    if choice is not None and choice.sharing is not None:
        tree = PrefixTree.of(ragged.ids(ids), ragged.lengths, choice.sharing)
        if choice.sharing.gains(Piece.whole(tree.lengths, tree.order, tree.common)):
            samples = tree
        else:  # for the rest of this batch, so that the forward pass packs what was planned
            current_choice.set(choice._replace(not_shared="prefixes that are too short to pay"))

    def micro_batches(multiple_of: int) -> list[list[int]]:
        # An oversize sample is refused below, once all ranks know of it.
        made = plan(samples, Spec(recipe="none"), max(budget, longest), multiple_of=multiple_of)
        return made.ranks[0]

    chosen = micro_batches(1)
    count = max(len(chosen), call.min_num_micro_batch or 1)
    fewest_samples = len(ragged.lengths)
    if dist.is_initialized() and call.same_micro_num_in_dp and call.dp_group is not None:
        extremes = torch.tensor([count, longest, -fewest_samples], device=current_device())
        dist.all_reduce(extremes, dist.ReduceOp.MAX, call.dp_group)
        count, longest, fewest_samples = extremes.abs().tolist()
    count = round_up(count, call.num_batches_divided_by or 1)

    if longest > budget:
        raise InputError(f"a sample of {longest} tokens exceeds max_token_len={budget}")
    if count > fewest_samples:
        raise InputError(
            f"every rank needs {count} micro-batches, but one has only {fewest_samples} samples"
        )
    if len(chosen) != count:
        chosen = micro_batches(count)
    return [index_select_tensor_dict(call.batch, members) for members in chosen], chosen
