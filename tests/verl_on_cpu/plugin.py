"""Importing this gives verl a CPU platform, its engines on that platform, and a rollout."""

import contextlib
import types
from importlib import import_module
from itertools import pairwise

import torch
import torch.distributed as dist
from torch.distributed.fsdp import _init_utils
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.utils import import_utils

CPU = torch.device("cpu")
ROLLOUT = "tests.verl_on_cpu.rollout"  # by name, since importing it may be what loads this module


def nothing(*args, **kwargs):
    return None


def zero(*args, **kwargs):
    return 0


class Platform(PlatformCUDA):
    """Ray still hands out GPUs, which are only names."""

    device_name = "cpu"
    device_module = types.SimpleNamespace(
        **dict.fromkeys(("empty_cache", "synchronize", "set_device", "manual_seed"), nothing),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "device_count"), zero),
        **dict.fromkeys(("memory_reserved", "max_memory_reserved"), zero),
        mem_get_info=lambda *args: (0, 0),
        get_device_name=lambda *args: "CPU",
        current_device=lambda: CPU,
        is_available=lambda: False,
    )
    set_device = synchronize = manual_seed = manual_seed_all = nothing
    set_allocator_settings = empty_cache = nothing

    def is_available(self):
        return True

    def current_device(self):
        return CPU

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, message):
        return contextlib.nullcontext()


def varlen_attention(query, key, value, mask, length, *, position_ids, softmax_scale, **options):
    """FlashAttention's call on [1, rows, heads, d], on the CPU kernel that rlpack uses too."""
    assert mask is None and not options.get("sliding_window")
    if position_ids is None:  # the dummy image, whose result verl multiplies by 0
        return value
    starts = (position_ids[0] == 0).nonzero()[:, 0].tolist()
    sizes = [end - start for start, end in pairwise([*starts, length])]
    samples = zip(*(x.to(value.dtype).split(sizes, 1) for x in (query, key, value)), strict=True)
    outputs = []
    for sample in samples:
        out = scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in sample),
            is_causal=True,
            scale=softmax_scale,
            enable_gqa=True,
        )
        outputs.append(out.transpose(1, 2))
    return torch.cat(outputs, dim=1)


def install():
    set_platform(Platform())
    import_utils.is_trl_available = lambda: False  # verl knows only much older releases of TRL

    from verl.models.transformers import monkey_patch
    from verl.workers.engine import EngineRegistry
    from verl.workers.engine.fsdp import transformer_impl as fsdp
    from verl.workers.rollout import base, replica

    from tests.verl_on_cpu import megatron

    # verl would ask for the back end "cpu:gloo,cpu:gloo".
    start_group = dist.init_process_group
    dist.init_process_group = lambda backend=None, **options: start_group("gloo", **options)
    _init_utils._check_module_states_for_sync_module_states = nothing  # which asks for a GPU
    fsdp.load_fsdp_model_to_gpu = nothing
    # A reference policy is offloaded to pinned memory, which takes a GPU.
    torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor

    monkey_patch._flash_attention_forward = varlen_attention
    check = PreTrainedModel._check_and_adjust_attn_implementation
    PreTrainedModel._check_and_adjust_attn_implementation = lambda self, name, *args, **kwargs: (
        name if name == "flash_attention_2" else check(self, name, *args, **kwargs)
    )

    for kind, engines in {
        "language_model": (fsdp.FSDPEngineWithLMHead, megatron.WithLMHead),
        "value_model": (fsdp.FSDPEngineWithValueHead, megatron.WithValueHead),
    }.items():
        EngineRegistry.register(kind, ["fsdp", "fsdp2"], device="cpu")(engines[0])
        EngineRegistry.register(kind, "megatron", device="cpu")(engines[1])

    replica.RolloutReplicaRegistry.register("scripted", lambda: import_module(ROLLOUT).Replica)
    base._ROLLOUT_REGISTRY["scripted", "async"] = f"{ROLLOUT}.WeightRecorder"


install()
