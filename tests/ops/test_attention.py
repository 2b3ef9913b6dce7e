from typing import NamedTuple

import numpy as np
import pytest
import torch

from rlpack import Spec, preprocess_bshd, preprocess_thd
from rlpack.ops.attention import attention, by_blocks, tiles
from rlpack.ops.runs import Runs
from rlpack.packing.cost import ALWAYS_SHARE
from tests import reference


class Layer(NamedTuple):
    window: int | None = None
    chunked: bool = False
    cap: float | None = None
    has_sinks: bool = False
    width: int = 64
    value_width: int = 64

    def runs(self, index, rank=0):
        runs = Runs.of(index, rank)
        return runs if self.window is None else runs.within(self.window, index, self.chunked)

    def sees(self, length):
        key = torch.arange(length)
        query = key[:, None]
        if self.window is None:
            return key <= query
        if self.chunked:
            return (key <= query) & (key // self.window == query // self.window)
        return (key <= query) & (query - key < self.window)

    def one_sample(self, query, key, value, sinks):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query, key) / self.width**0.5
        if self.cap:
            scores = self.cap * (scores / self.cap).tanh()
        scores = scores.masked_fill(~self.sees(len(query)), -torch.inf)
        if self.has_sinks:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], -1)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)


LAYERS = {
    "plain": Layer(),
    "sliding": Layer(window=19),
    "chunked": Layer(window=19, chunked=True),
    "capped": Layer(cap=1.5),
    "sinks": Layer(has_sinks=True),
    "narrow values": Layer(width=24, value_width=8),
    "wide values": Layer(width=32, value_width=80),
    "everything": Layer(window=150, cap=2.0, has_sinks=True, width=192, value_width=128),
}


def random_index(seed, step):
    """Nine consecutive seeds cover cp 1 to 3, each with shared prefixes, plain THD and BSHD."""
    ids, mask, _ = reference.batch(reference.random_tree(seed, step=step))
    spec = Spec(cp=1 + seed % 3)
    layout = ("shared", "thd", "bshd")[seed // 3 % 3]
    if layout == "bshd":
        return preprocess_bshd(ids, mask, spec).index
    share_prefix = ALWAYS_SHARE if layout == "shared" else False
    return preprocess_thd(ids, mask, spec, share_prefix=share_prefix).index


def check(seed, layer=Layer(), device="cpu", dtype=torch.float32, tolerance=1e-5, step=24):
    """Compare every cp rank's attention, and its gradients, with the formula for each sample."""
    index = random_index(seed, step)
    torch.manual_seed(seed)
    shapes = (4, layer.width), (2, layer.width), (2, layer.value_width)
    inputs = [torch.randn(index.total, *shape, requires_grad=True) for shape in shapes]
    sinks = torch.randn(4, requires_grad=True)
    q, k, v = (x.to(device, dtype) for x in inputs)
    options = dict(cap=layer.cap, sinks=sinks.to(device) if layer.has_sinks else None)
    shards = [
        attention(q[rows], k, v, layer.runs(index, rank), **options)
        for rank, rows in enumerate(index.shards)
    ]
    actual = torch.cat(shards)[index.places].float().cpu()

    samples = torch.from_numpy(index.rows).split(index.lengths.tolist())
    expected = torch.cat([layer.one_sample(*(x[rows] for x in inputs), sinks) for rows in samples])
    assert reference.relative(actual, expected.detach()) < tolerance

    leaves = [*inputs, sinks] if layer.has_sinks else inputs
    upstream = torch.randn_like(actual)
    actual_gradients = torch.autograd.grad(actual, leaves, upstream)
    expected_gradients = torch.autograd.grad(expected, leaves, upstream)
    for ours, theirs in zip(actual_gradients, expected_gradients, strict=True):
        assert reference.relative(ours, theirs) < tolerance


@pytest.mark.parametrize("seed", range(27))
def test_matches_one_causal_call_a_sample(seed):
    check(seed)


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_each_kind_of_layer(layer, seed):
    check(seed, layer, step=60)


@pytest.mark.parametrize("threads", [2, 3])
def test_key_heads_that_do_and_do_not_fill_the_threads(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    check(1)


def test_bf16_stays_close_to_fp32():
    check(1, dtype=torch.bfloat16, tolerance=2e-2)


def test_the_backward_pass_drops_what_the_forward_pass_dropped():
    index = preprocess_thd(torch.tensor([[1, 2, 3], [1, 2, 4]]), None, Spec(recipe="none")).index
    inputs = [torch.randn(index.total, 2, 4, dtype=torch.float64).requires_grad_() for _ in "qkv"]

    def dropped(*operands):
        torch.manual_seed(0)
        return attention(*operands, Runs.of(index), dropout=0.4)

    assert not torch.allclose(dropped(*inputs), attention(*inputs, Runs.of(index)))
    assert torch.autograd.gradcheck(dropped, inputs)


def test_a_window_does_no_work_on_keys_outside_it():
    window = 50
    tile = 64
    index = preprocess_thd(torch.arange(2 * 5000).view(2, -1)).index
    runs = Runs.of(index).within(window, index)
    blocks = by_blocks.blocks_of(runs, torch.device("cpu"))
    assert max(len(block.keys) for block in blocks) < by_blocks.BLOCK_ROWS + window
    some_seen, _ = tiles.seen_tiles(runs, tile, tile)
    # Two tiles hold the window. A third holds the border between the samples.
    assert some_seen.sum(1).max() == 3


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("name", ["plain", "sliding", "chunked", "everything"])
def test_a_gpu_visits_every_pair_and_masks_all_that_need_it(name, seed):
    query_rows, key_rows = 16, 8
    runs = LAYERS[name].runs(random_index(seed, step=100))
    first, stop = runs.reader_places
    places = np.arange(len(runs.queries))[:, None]
    sees = (first <= places) & (places < stop)
    if runs.window is not None:
        sees &= runs.window.positions >= runs.window.earliest[places]

    tile_of_pair = places // query_rows, np.arange(len(first)) // key_rows
    some_seen, all_seen = (x[tile_of_pair] for x in tiles.seen_tiles(runs, query_rows, key_rows))
    assert np.array_equal(all_seen | (some_seen & sees), sees)
