"""What `make test-sglang` cannot show on a CPU: the calls on a GPU, and quantised weights."""

from unittest import mock

import torch

from rlpack import Actor
from rlpack.rollout import sglang
from rlpack.rollout.engine import EngineSpec
from tests import reference as ref

BATCH = ref.batch(ref.random_tree(1))


def test_a_server_gets_its_memory_back_before_its_quantised_weights(folders, tmp_path):
    actor = Actor.from_pretrained(folders())
    buckets = list(actor.export("fp8_block"))
    paths = []

    def call(path, body):
        paths.append(path)
        if path == "update_weights_from_disk":
            served.append(Actor.from_pretrained(body["model_path"]))
        return {"success": True}

    served = []
    spec = EngineSpec(
        config=actor.config, dtype=torch.float32, batch_size=8, quantization="fp8_block"
    )
    with (
        mock.patch.object(sglang, "OwnServer", return_value=mock.Mock(call=call)),
        mock.patch.object(sglang.tempfile, "tempdir", str(tmp_path)),
    ):
        engine = sglang.SglangEngine(spec)
        engine.load(buckets)
        with mock.patch.object(torch.cuda, "is_available", return_value=True):
            engine.rest()
        engine.load(buckets)

    assert paths == [
        "release_memory_occupation",
        "resume_memory_occupation",
        "update_weights_from_disk",
    ]
    assert not list(tmp_path.rglob("*.safetensors"))
    expected = actor.log_probs(*BATCH).log_probs.detach()
    assert 1e-4 < ref.relative(served[0].log_probs(*BATCH).log_probs, expected) < 0.1
