"""How ranks tell each other what they are about to do."""

from typing import Any

import torch.distributed as dist


def from_every_rank[Value](value: Value, group: dist.ProcessGroup | None = None) -> list[Value]:
    """Each rank's value, in the order of the ranks. None stands for all of them."""
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
