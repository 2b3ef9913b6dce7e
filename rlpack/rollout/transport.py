"""Weights from the actor to rollout workers: device to device, as bytes, and with no pickle.

Each bucket is a JSON header, then its tensors in the header's order. An empty header ends a sync.
"""

import json
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlpack.actor.parallel import current_device
from rlpack.quant import Quantized
from rlpack.rollout.engine import Weights

SENDER = 0


class WeightChannel:
    """A process group of its own, so that the receivers need not be part of Megatron's world.

    Args:
        store: Where the members meet. This returns once all have come.
        member: 0 for the sender, and from 1 for the receivers.
        members: Their number, with the sender.
        timeout: For each transfer.
    """

    def __init__(self, store: dist.Store, member: int, members: int, timeout: timedelta) -> None:
        self._device = current_device()
        kind: Any = dist.ProcessGroupNCCL if self._device.type == "cuda" else dist.ProcessGroupGloo
        self._group = kind(dist.PrefixStore("weights", store), member, members, timeout)

    def send(self, buckets: Iterable[Weights]) -> None:
        """Give every receiver all the buckets."""
        for bucket in buckets:
            self._send_header({name: _describe(weight) for name, weight in bucket.items()})
            for weight in bucket.values():
                for tensor in _tensors(weight):
                    self._broadcast(tensor.contiguous())
        self._send_header({})

    def receive(self) -> Iterator[Weights]:
        """The weights of one `send`, one at a time, on this worker's device."""
        while header := self._receive_header():
            for name, description in header.items():
                tensors = [self._receive_tensor(*spec) for spec in description["tensors"]]
                format = description["format"]
                yield {name: tensors[0] if format is None else Quantized(format, *tensors)}

    def _send_header(self, header: dict[str, Any]) -> None:
        text = torch.frombuffer(bytearray(json.dumps(header).encode()), dtype=torch.uint8)
        self._broadcast(torch.tensor([len(text)], device=self._device))
        self._broadcast(text.to(self._device))

    def _receive_header(self) -> dict[str, Any]:
        size = int(self._receive_tensor([1], "int64"))
        text = self._receive_tensor([size], "uint8")
        return json.loads(text.cpu().numpy().tobytes())

    def _receive_tensor(self, shape: list[int], dtype: str) -> Tensor:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)
        self._broadcast(tensor)
        return tensor

    def _broadcast(self, tensor: Tensor) -> None:
        # As bytes, since gloo has no FP8 types.
        self._group.broadcast(tensor.view(-1).view(torch.uint8), SENDER).wait()


def _tensors(weight: Tensor | Quantized) -> list[Tensor]:
    return weight.tensors if isinstance(weight, Quantized) else [weight]


def _describe(weight: Tensor | Quantized) -> dict[str, Any]:
    specs = [
        (tensor.shape, str(tensor.dtype).removeprefix("torch.")) for tensor in _tensors(weight)
    ]
    return {"format": weight.format if isinstance(weight, Quantized) else None, "tensors": specs}
