"""Inductor and Triton at work for an H100 that is not there.

Calls are traced on the meta device. Each graph is then moved to a fake CUDA device and lowered,
and Inductor writes its Triton source, which can be compiled without a driver.
"""

import contextlib
import importlib.util
import os
import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from tests.gpu_on_cpu.process import PEERS

H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    warp_size=32,
    multi_processor_count=132,
    regs_per_multiprocessor=2**16,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
    shared_memory_per_multiprocessor=228 * 2**10,
)
KERNEL_SOURCE = re.compile(r"^import triton$.*?(?=^# kernel path|^async_compile)", re.DOTALL | re.M)


def prepare(cache):
    """Make Triton importable, and keep what the compilers write in the folder `cache`."""
    sys.path.append(str(PEERS))
    os.environ["TRITON_CACHE_DIR"] = str(cache / "triton")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "inductor")


@contextlib.contextmanager
def _h100():
    import torch
    from torch._dynamo.device_interface import CudaInterface

    def properties(device=None):
        return H100

    with (
        mock.patch("torch.cuda.current_device", return_value=0),
        mock.patch("torch.cuda.get_device_name", return_value=H100.name),
        mock.patch("torch.cuda.get_device_capability", return_value=(H100.major, H100.minor)),
        mock.patch.object(torch.cuda, "get_device_properties", properties),
        mock.patch.object(CudaInterface, "get_device_properties", properties),
        mock.patch.object(CudaInterface.Worker, "get_device_properties", properties),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value="h100"),
        mock.patch("torch._inductor.scheduler.has_triton", return_value=True),
    ):
        yield


def _write_kernels(graph):
    """The Python module that Inductor writes for a copy of this graph on the GPU."""
    import copy

    import torch
    from torch._guards import detect_fake_mode
    from torch._inductor.debug import DebugContext
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V
    from torch.utils._pytree import tree_map_only

    mode = detect_fake_mode([node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")])

    def moved(x):
        with mode:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0")

    graph = copy.deepcopy(graph)
    for module in graph.modules():
        for node in module.graph.nodes:
            if "val" in node.meta:
                node.meta["val"] = tree_map_only(torch.Tensor, moved, node.meta["val"])
            if "device" in node.kwargs:
                node.update_kwarg("device", torch.device("cuda:0"))
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]

    with _h100(), V.set_fake_mode(mode), V.set_debug_handler(DebugContext()):
        lowering = GraphLowering(graph, example_inputs=inputs, shape_env=mode.shape_env)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            wrapper, _ = lowering.codegen()
    return wrapper.value


@contextlib.contextmanager
def lowering():
    """Lower what `torch.compile` traces inside. Yields the flex kernels' sources, as they come."""
    import torch
    from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import select_decomp_table

    kernels = []

    def lower(graph, example_inputs):
        for source in KERNEL_SOURCE.findall(_write_kernels(graph)):
            if "def triton_tem" in source:
                kernels.append(source)
        return make_boxed_func(graph.forward)

    backend = aot_autograd(
        fw_compiler=lower,
        decompositions=select_decomp_table(),
        partition_fn=min_cut_rematerialization_partition,
    )
    torch.compiler.reset()
    with (
        torch.compiler.set_stance(force_backend=backend),
        mock.patch("torch.nn.attention.flex_attention._validate_device", lambda *tensors: None),
    ):
        yield kernels


def shared_memory(source):
    """Compile one of Inductor's template kernels for sm_90. Returns the bytes that it needs."""
    import triton
    from triton.backends.compiler import GPUTarget

    found = SimpleNamespace()

    def template(*, num_stages, num_warps, triton_meta, **_):
        found.options = {"num_stages": num_stages, "num_warps": num_warps}
        found.meta = triton_meta

        def keep(kernel):
            found.kernel = kernel

        return keep

    # Triton reads a kernel's text from its file.
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("torch._inductor.runtime.triton_heuristics.template", template),
    ):
        path = Path(folder, "kernel.py")
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(importlib.util.module_from_spec(spec))

    meta = found.meta
    program = triton.compiler.ASTSource(
        found.kernel, meta["signature"], meta["constants"], meta["configs"][0]
    )
    compiled = triton.compile(program, GPUTarget("cuda", 90, H100.warp_size), found.options)
    return compiled.metadata.shared
