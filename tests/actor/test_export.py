import json
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from rlpack import Actor, Parallel, quant
from rlpack.actor import export, packed_model
from rlpack.models import hub
from tests import ranks
from tests import reference as ref

WIDE = dict(hidden_size=256, intermediate_size=256, head_dim=128, num_hidden_layers=2)
BATCH = ref.batch(ref.random_tree(1, count=4))
FORMATS = [None, *quant.FORMATS]


def as_bytes(buckets):
    parts = {
        name: getattr(weight, "tensors", [weight])
        for bucket in buckets
        for name, weight in bucket.items()
    }
    assert all(x.is_contiguous() for tensors in parts.values() for x in tensors)
    return {
        name: [(x.shape, x.view(torch.uint8).numpy().tobytes()) for x in tensors]
        for name, tensors in parts.items()
    }


def contiguous_collectives():
    stock = dist.broadcast

    def broadcast(tensor, *args, **kwargs):
        assert tensor.is_contiguous()
        return stock(tensor, *args, **kwargs)

    return mock.patch.object(dist, "broadcast", broadcast)


def exports(folder, parallel):
    actor = Actor.from_pretrained(folder, parallel=parallel)
    with contiguous_collectives():
        return [as_bytes(actor.export(format, bucket_bytes=2**20)) for format in FORMATS]


@pytest.mark.parametrize(
    ("family", "changes", "count", "axes"),
    [
        ("qwen2", dict(tie_word_embeddings=True), 4, dict(tp=2, pp=2)),
        ("llama", dict(intermediate_size=352, head_dim=32), 2, dict(tp=2)),  # the shards cut blocks
        ("qwen3_moe", dict(moe_intermediate_size=256), 4, dict(tp=2, ep=2)),
        ("qwen3_moe", dict(moe_intermediate_size=96), 4, dict(pp=2, ep=2)),
    ],
)
def test_every_layout_exports_the_bytes_of_one_rank(folders, family, changes, count, axes):
    folder = folders(family, **WIDE | changes)
    expected = exports(folder, Parallel())
    assert expected[0] == as_bytes([load_file(folder / "model.safetensors")])
    assert all(result == expected for result in ranks.run(count, exports, folder, Parallel(**axes)))


def cut_block(folder):
    return as_bytes(Actor.from_pretrained(folder, parallel=Parallel(tp=2)).export("fp8_block"))


def test_258_columns_over_two_ranks_equal_the_whole(folders):
    folder, name = folders(intermediate_size=258), "model.layers.0.mlp.down_proj.weight"
    whole = quant.quantize(load_file(folder / "model.safetensors")[name], "fp8_block")
    assert ranks.run(2, cut_block, folder)[1][name] == as_bytes([{name: whole}])[name]


def hold_like_te(actor):
    """Attach what Transformer Engine's FP8 parameters have: bytes, and padded scales."""
    for parameter, layout in actor.layouts().items():
        if not layout.is_layer_matrix:
            continue
        q = quant.quantize(parameter, "fp8_block")
        parameter._is_2D_scaled, parameter._rowwise_data = True, q.data.view(torch.uint8)
        parameter._rowwise_scale_inv = torch.nn.functional.pad(
            2 * q.scale, (0, -q.scale.shape[1] % 4), value=torch.nan
        )


def held_export(folder, parallel):
    actor = Actor.from_pretrained(folder, parallel=parallel)
    hold_like_te(actor)
    with contiguous_collectives():
        return {
            name: weight for bucket in actor.export("fp8_block") for name, weight in bucket.items()
        }


@pytest.mark.parametrize("axes", [dict(tp=2), dict(pp=2)], ids=str)
def test_parameters_held_in_fp8_go_out_as_they_are(folders, axes):
    folder = folders("qwen3_moe", **WIDE | dict(hidden_size=384, moe_intermediate_size=256))
    exported = ranks.run(2, held_export, folder, Parallel(**axes))[1]
    assert exported["model.layers.1.mlp.experts.1.up_proj.weight"].scale.shape == (2, 3)
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            q = quant.quantize(weight, "fp8_block")
            assert as_bytes([{name: exported[name]}]) == as_bytes(
                [{name: quant.Quantized(q.format, q.data, 2 * q.scale)}]
            )
        else:
            assert torch.equal(exported[name], weight)


def trimmed_broadcast():
    padded, seen, stock = (
        torch.arange(16.0).view(2, 2, 4) * (dist.get_rank() == 0),
        [],
        dist.broadcast,
    )
    with mock.patch.object(dist, "broadcast", lambda x, source: (seen.append(x), stock(x, source))):
        export.broadcast(padded[..., :3], 0)
        trimmed = padded[..., :3].clone()
        export.broadcast(padded, 0)
    return trimmed, [(x.is_contiguous(), x.data_ptr() == padded.data_ptr()) for x in seen]


def test_only_a_trimmed_tensor_is_copied_for_a_collective():
    for trimmed, seen in ranks.run(2, trimmed_broadcast):
        assert torch.equal(trimmed, torch.arange(16.0).view(2, 2, 4)[..., :3]) and seen == [
            (True, False),
            (True, True),
        ]


def poisoned(folder):
    actor = Actor.from_pretrained(folder, parallel=Parallel(pp=2))
    if dist.get_rank() == 1:
        actor.model.decoder.layers[0].mlp.linear_fc2.weight.data[0, 0] = torch.inf
    with pytest.raises(ValueError) as error:
        next(actor.export("fp8_block"))
    return str(error.value)


def test_a_non_finite_weight_is_refused_on_every_rank(folders):
    assert (
        ranks.run(2, poisoned, folders())
        == ["model.layers.2.mlp.down_proj.weight is not finite: it holds inf"] * 2
    )


class LiveBytes(TorchDispatchMode):
    """The peak of newly made storage. torch's profiler would miss what gloo's threads free."""

    def __init__(self, existing):
        super().__init__()
        self.sizes, self.peak = {StorageWeakRef(x.untyped_storage()): 0 for x in existing}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        self.sizes = {
            storage: size for storage, size in self.sizes.items() if not storage.expired()
        }
        for x in out if isinstance(out, tuple | list) else [out]:
            if torch.is_tensor(x) and not x.is_meta:
                self.sizes.setdefault(
                    StorageWeakRef(x.untyped_storage()), x.untyped_storage().nbytes()
                )
        self.peak = max(self.peak, sum(self.sizes.values()))
        return out


def export_peaks(folder):
    actor, peaks = Actor.from_pretrained(folder, parallel=Parallel(tp=2)), []
    for format in FORMATS:
        with LiveBytes(actor.parameters()) as live:
            for _ in actor.export(format, bucket_bytes=2**22):
                pass
        peaks.append(live.peak)
    return peaks


def test_export_stays_within_its_bucket(folders):
    for peaks in ranks.run(2, export_peaks, folders(**WIDE | dict(num_hidden_layers=8))):
        assert 2**20 < min(peaks) <= max(peaks) <= 2**22


def test_fp8_halves_the_quantised_layers(folders):
    (bucket,) = Actor.from_pretrained(folders(**WIDE)).export("fp8_block")
    layers = [weight for weight in bucket.values() if isinstance(weight, quant.Quantized)]
    assert len(layers) == 14 and sum(q.nbytes for q in layers) <= 0.55 * sum(
        2 * q.data.numel() for q in layers
    )


@pytest.mark.parametrize(
    ("family", "format"),
    [("qwen3_moe", None), ("qwen3_moe", "fp8_block"), *(("qwen2", format) for format in FORMATS)],
)
def test_transformers_reads_what_is_saved(folders, tmp_path, family, format):
    extra = (
        dict(moe_intermediate_size=128) if family == "qwen3_moe" else dict(tie_word_embeddings=True)
    )
    actor = Actor.from_pretrained(folders(family, **WIDE, **extra))
    with mock.patch.object(packed_model, "SAVE_BUCKET_BYTES", 2**20):
        actor.save_pretrained(tmp_path, format)
    assert (tmp_path / hub.INDEX_FILE).exists()
    weights = {
        name: w.dequantize() if format and name.endswith("_proj.weight") else w
        for b in actor.export(format)
        for name, w in b.items()
    }
    actor.load_weights(weights)
    expected, model = actor.log_probs(*BATCH).log_probs.detach(), ref.load_quantized(tmp_path)
    assert ref.relative(ref.log_probs(model, *BATCH)[0], expected) < (
        0.01 if format else 1e-5
    )  # it decodes to bf16
    if format in ("fp8_block", "mxfp8", None):
        assert torch.equal(Actor.from_pretrained(tmp_path).log_probs(*BATCH).log_probs, expected)
    else:
        with pytest.raises(ValueError, match=f"quantization_config .{format}"):
            Actor.from_pretrained(tmp_path)


def test_saving_again_replaces_the_earlier_files(folders, tmp_path):
    actor = Actor.from_pretrained(folders())
    actor.save_pretrained(tmp_path)
    with mock.patch.object(packed_model, "SAVE_BUCKET_BYTES", 2**18):
        Actor.from_pretrained(tmp_path).save_pretrained(tmp_path, dtype=torch.bfloat16)
    assert not (tmp_path / hub.SINGLE_FILE).exists()
    assert AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.bfloat16


def test_the_actor_starts_from_per_tensor_fp8_with_fused_experts(folders, tmp_path):
    source = AutoModelForCausalLM.from_pretrained(folders("qwen3_moe"))
    stored = {}
    for name, weight in source.state_dict().items():
        if "proj" not in name:
            stored[name] = weight
            continue
        parts = weight.unflatten(-2, (2 if "gate_up" in name else 1, -1))
        scale = parts.abs().amax((-2, -1), keepdim=True) / 448
        data = (parts / scale).to(torch.float8_e4m3fn)
        stored |= {name: data.view(weight.shape), f"{name}_scale": scale.squeeze()}
        weight.copy_((data.float() * scale).view(weight.shape))
    save_file(stored, tmp_path / hub.SINGLE_FILE)
    config = source.config.to_dict() | {
        "quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    actual = Actor.from_pretrained(tmp_path).log_probs(*BATCH).log_probs
    assert ref.relative(actual, ref.log_probs(source, *BATCH)[0].detach()) < 1e-5


def test_a_checkpoint_that_does_not_match_its_config_is_refused(folders, tmp_path):
    shutil.copytree(folders(), tmp_path, dirs_exist_ok=True)
    weights, name = load_file(folders() / hub.SINGLE_FILE), "model.norm.weight"
    for changed, message in ({name: weights[name][1:]}, "has shape"), ({}, "has no tensor"):
        save_file(
            {k: v for k, v in weights.items() if k != name} | changed, tmp_path / hub.SINGLE_FILE
        )
        with pytest.raises(ValueError, match=message):
            Actor.from_pretrained(tmp_path)


def test_transformers_reads_partial_fp8_blocks_in_compressed_tensors_form(folders, tmp_path):
    Actor.from_pretrained(folders(hidden_size=192, intermediate_size=320)).save_pretrained(
        tmp_path, "fp8_block_ct"
    )
    expected, model = (
        Actor.from_pretrained(tmp_path).log_probs(*BATCH).log_probs.detach(),
        ref.load_quantized(tmp_path),
    )
    assert ref.relative(ref.log_probs(model, *BATCH)[0], expected) < 0.01
