"""Transformer Engine's real Python layer, on a CPU that it takes for a B200.

`load` changes the process for good, so it belongs in a `second_python`, before Megatron's import.
"""

import contextlib
import importlib
import os
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from tests.gpu_on_cpu import te_kernels
from tests.gpu_on_cpu.process import ISOLATED, PEERS, second_python

B200 = types.SimpleNamespace(major=10, minor=0, multi_processor_count=148)
"""It has every recipe, and multiplies FP8 in any layout, so no transposed copies are kept."""

SWITCHES = {
    "NVTE_PROJECT_BUILDING": "1",  # loads no CUDA library
    "NVTE_UNFUSED_FP8_UPDATE": "1",  # updates the scales in Python
    "NVTE_MASKED_SOFTMAX_FUSION": "0",
    "NVTE_TORCH_COMPILE": "0",
    "TORCHDYNAMO_DISABLE": "1",
}


class _AnyMember(type):
    """An enumeration that numbers its members as they are asked for."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        number = len(vars(cls))
        setattr(cls, name, number)
        return number


class _Extension(types.ModuleType):
    """The compiled extension. Every name can be imported, but only the twins can be called."""

    __all__ = ("layernorm_fwd", "layernorm_bwd", "rmsnorm_fwd", "rmsnorm_bwd", "get_cudnn_version")

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        if hasattr(te_kernels, name):
            value = getattr(te_kernels, name)
        elif name[0].isupper():
            value = _AnyMember(name, (), {})
        else:
            value = mock.Mock(side_effect=NotImplementedError(f"{name} has no twin in te_kernels"))
        setattr(self, name, value)
        return value


def _is_available():
    """Only Transformer Engine sees a GPU. Megatron and rlpack keep to their ways on a CPU."""
    return sys._getframe(1).f_globals["__name__"].startswith("transformer_engine")


def load():
    """Import Transformer Engine, and let rlpack choose it."""
    assert ISOLATED.is_dir(), f"{ISOLATED} is missing: run `make peers`"
    os.environ.update(SWITCHES)
    sys.path += [str(ISOLATED), str(PEERS)]
    sys.modules["transformer_engine_torch"] = _Extension("transformer_engine_torch")
    sys.modules["transformer_engine.jax"] = None
    sys.modules["torchao"] = None  # transformers would load it from beside Triton
    # It would import onnx and onnxscript.
    sys.modules["transformer_engine.pytorch.onnx_extensions"] = mock.MagicMock()

    torch.cuda.is_available = _is_available
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.cuda.synchronize = lambda *device: None
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.get_device_properties = lambda *device: B200
    torch.cuda.get_device_capability = lambda *device: (B200.major, B200.minor)
    torch.cuda.nvtx.range = lambda name: contextlib.nullcontext()

    # The package tries its PyTorch half on import, which must wait until the loader is off.
    sys.modules["transformer_engine.pytorch"] = None
    package = importlib.import_module("transformer_engine")
    del sys.modules["transformer_engine.pytorch"]
    package.TE_DEVICE_TYPE = "cpu"
    package.common.load_framework_extension = lambda framework: None
    importlib.import_module("transformer_engine.pytorch")
    distributed = sys.modules["transformer_engine.pytorch.distributed"]
    distributed._get_cuda_rng_state = distributed._set_cuda_rng_state = lambda *_, **__: None
    for name, module in list(sys.modules.items()):
        if name.startswith("transformer_engine.") and hasattr(module, "canonicalize_device"):
            module.canonicalize_device = lambda device: torch.device("cpu")

    from rlpack.actor import options

    options._te_can_run = lambda: True
    torch.version.cuda = "13.0"


def forget_layers():
    """Drop the earlier models from the buffers in which all layers' amaxes are reduced."""
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    FP8GlobalStateManager.reset()


def _join(store_path, rank, count):
    load()
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(store_path), count)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=60)
    )


def _afresh(function, args, kwargs):
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    forget_layers()
    return function(*args, **kwargs)


@contextlib.contextmanager
def ranks(count, folder):
    """Yield `call(function, ...)`, which returns the results of `count` ranks that have `load`ed.

    They meet through a file in `folder`.
    """
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(second_python(os.getpid)) for _ in range(count)]
        threads = stack.enter_context(ThreadPoolExecutor(count))

        def join(rank):
            processes[rank](_join, folder / "store", rank, count)

        def call(function, *args, **kwargs):
            return list(threads.map(lambda run: run(_afresh, function, args, kwargs), processes))

        list(threads.map(join, range(count)))
        yield call
