import pickle
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from rlpack import quant
from rlpack.rollout.transport import WeightChannel
from tests import ranks
from tests.actor.test_export import as_bytes


def buckets():
    weight = torch.randn(130, 256, generator=torch.Generator().manual_seed(0))
    quantized = {format: quant.quantize(weight, format) for format in quant.FORMATS}
    return [quantized, {"plain": weight.bfloat16(), "norm": weight[0]}]


def transfer(path):
    member = dist.get_rank()
    channel = WeightChannel(dist.FileStore(str(path), -1), member, 3, timedelta(seconds=60))
    with mock.patch.multiple(pickle, dumps=None, loads=None, Pickler=None, Unpickler=None):
        if member == 0:
            return [channel.send(buckets()) for _ in range(2)]
        return [as_bytes(channel.receive()) for _ in range(2)]


def test_every_format_reaches_every_worker_unchanged_and_with_no_pickle(tmp_path):
    _, *received = ranks.run(3, transfer, tmp_path / "store")
    assert received == [[as_bytes(buckets())] * 2] * 2
