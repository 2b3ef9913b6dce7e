"""rlpack's flex_attention call: its values on a CPU, and its kernels for an H100."""

from unittest import mock

import pytest
import torch

from rlpack import Spec, preprocess_thd
from rlpack.ops.attention import attention, by_flex
from rlpack.ops.runs import Runs
from rlpack.packing.cost import ALWAYS_SHARE
from tests.gpu_on_cpu import inductor
from tests.gpu_on_cpu.process import linux_only, second_python

pytestmark = linux_only
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    with second_python(inductor.prepare, tmp_path_factory.mktemp("compilers")) as call:
        yield call


def forked_runs(rows, cp=1):
    """The last rank's view of two samples that share a prefix, and take about `rows` rows."""
    prefix = rows // 3
    first = prefix + (rows - prefix + 1) // 2
    second = prefix + (rows - prefix) // 2
    ids = torch.ones(2, first, dtype=torch.long)
    ids[1, prefix:] = 2
    mask = torch.arange(first) < torch.tensor([[first], [second]])
    packed = preprocess_thd(ids, mask, Spec(cp=cp, recipe="none"), share_prefix=ALWAYS_SHARE)
    return Runs.of(packed.index, cp - 1)


def operands(runs, heads, kv_heads, width, **options):
    query = torch.randn(len(runs.queries), heads, width, **options)
    key = torch.randn(len(runs.reach), kv_heads, width, **options)
    value = torch.randn(len(runs.reach), kv_heads, width, **options)
    return query, key, value


def kernels(row_counts, heads=32, kv_heads=8, width=128, dtype=torch.bfloat16, cp=1, train=True):
    """The sources of the kernels that batches of these sizes need, one batch after another."""
    with inductor.lowering() as sources:
        for rows in row_counts:
            runs = forked_runs(rows, cp)
            inputs = operands(
                runs, heads, kv_heads, width, dtype=dtype, device="meta", requires_grad=train
            )
            out = by_flex.attend(*inputs, runs, width**-0.5)
            assert out.shape == inputs[0].shape
            if train:
                out.backward(torch.empty(out.shape, dtype=dtype, device="meta"))
    return sources


def assert_both_passes(sources):
    forward, backward = sources
    assert "arg_DQ" not in forward
    assert "arg_DQ" in backward


def test_a_short_batch_with_grouped_heads_lowers_in_both_passes(call):
    assert_both_passes(call(kernels, [100]))


def test_batches_of_new_sizes_reuse_one_graph(call):
    """The first size has a graph of its own, and the second makes the sizes dynamic."""
    sources = call(kernels, [300, 700, 513, 1024, 20_000], cp=2, train=False)
    assert len(sources) == 2


@slow
@pytest.mark.parametrize("rows", [1, 17, 128, 129, 2**17])
def test_any_number_of_rows_lowers(call, rows):
    assert_both_passes(call(kernels, [rows]))


@slow
@pytest.mark.parametrize("cp", [1, 2])
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (9, 3), (64, 1)])
def test_any_ratio_of_heads_lowers(call, heads, kv_heads, cp):
    assert_both_passes(call(kernels, [200], heads, kv_heads, cp=cp))


@slow
@pytest.mark.parametrize("cp", [1, 2])
def test_a_run_of_every_size_needs_few_graphs(call, cp):
    sources = call(kernels, [*range(300, 0, -1), 4096, 50_000], cp=cp)
    graphs = len(sources) // 2
    assert 2 <= graphs <= 8


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [8, 75, 256])
def test_kernels_compile_and_fit_in_shared_memory(call, width, dtype):
    sources = call(kernels, [300], width=width, dtype=dtype)
    assert_both_passes(sources)
    for source in sources:
        assert call(inductor.shared_memory, source) <= inductor.H100.shared_memory_per_block_optin


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("width", "scale", "cp"), [(8, 0.5, 1), (75, 0.3, 2)])
def test_padded_heads_give_the_cpu_kernels_values_and_gradients(width, scale, cp):
    torch.manual_seed(0)
    runs = forked_runs(150, cp)
    inputs = operands(runs, 4, 2, width, requires_grad=True)
    upstream = torch.randn_like(inputs[0])
    expected = attention(*inputs, runs, scale)

    # torch refuses gradients on a CPU for want of a fused kernel. Its plain formulas have them.
    with (
        mock.patch("torch.nn.attention.flex_attention._validate_device", lambda *tensors: None),
        torch.compiler.set_stance("force_eager"),
    ):
        actual = by_flex.attend(*inputs, runs, scale)
        gradients = torch.autograd.grad(actual, inputs, upstream)

    expected_gradients = torch.autograd.grad(expected, inputs, upstream)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-4, rtol=0)
