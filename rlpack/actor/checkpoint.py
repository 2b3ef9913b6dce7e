"""A model and its optimizer in Megatron's distributed checkpoint, which any parallel layout can load."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core import parallel_state as mpu
from megatron.core.dist_checkpointing.strategies import torch as strategy

from rlpack.actor.actor import PackedModel
from rlpack.actor.optimizer import Optimizer
from rlpack.actor.parallel import cuda_calls
from rlpack.ops.patching import replaced


class _InProcess(strategy.TorchDistSaveShardedStrategy):
    """The same files, without the helper processes of megatron-core 0.16, which outlive a killed worker."""

    def save(self, sharded: dict[str, Any], folder: Path) -> None:
        by_key = strategy._replace_state_dict_keys_with_sharded_keys(sharded, True)[0]
        planner = strategy.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        dcp.save(
            strategy.mcore_to_pyt_state_dict(by_key, False), checkpoint_id=folder, planner=planner
        )


def _sharded(
    model: PackedModel, optimizer: Optimizer | None, loading: bool
) -> tuple[dict[str, Any], list[Any]]:
    """What is stored, and the whole state of each of the optimizer's parts.

    Experts get a part of their own only under expert parallelism, so moments are stored by
    parameter, whichever part holds them.
    """
    group = mpu.get_data_parallel_group(with_context_parallel=True)
    metadata = {"distrib_optim_sharding_type": "fully_reshardable", "dp_cp_group": group}
    state = {
        f"model{i}": chunk.sharded_state_dict(metadata=metadata)
        for i, chunk in enumerate(model.chunks)
    }
    for chunk in state.values():  # FP8 scaling history is rebuilt as training goes on
        for name in [name for name in chunk if name.endswith("_extra_state")]:
            del chunk[name]
    parts = [
        _part_state(part, state, loading, metadata)
        for part in (optimizer.parts if optimizer else ())
    ]
    return state | {f"moments{i}": part.pop("param_state") for i, part in enumerate(parts)}, parts


def _part_state(
    part: Any, model_state: dict[str, Any], loading: bool, metadata: dict[str, Any]
) -> dict[str, Any]:
    """Megatron drops the padding between buckets, yet indexes as if it were there. So declare that there is none."""
    with contextlib.ExitStack() as stack:
        for buffer in part.buffers:
            stack.enter_context(replaced(buffer, "numel_unpadded", buffer.numel))
            for bucket in buffer.buckets:
                stack.enter_context(replaced(bucket, "numel_unpadded", bucket.grad_data.numel()))
        return part.sharded_state_dict(model_state, loading, metadata=metadata)


def save(folder: Path, model: PackedModel, optimizer: Optimizer) -> None:
    """Every rank must call this."""
    folder.mkdir(parents=True, exist_ok=True)
    with cuda_calls(), _as_os_error(f"cannot write {folder}"):
        state = _sharded(model, optimizer, loading=False)[0] | {"updates": optimizer.updates}
        dist_checkpointing.save(state, str(folder), _InProcess("torch_dist", 1))


def load(folder: Path, model: PackedModel, optimizer: Optimizer | None = None) -> None:
    with cuda_calls(), _as_os_error(f"cannot read {folder}"):
        wanted, parts = _sharded(model, optimizer, loading=True)
        state = dist_checkpointing.load(wanted, str(folder))
        for i, chunk in enumerate(model.chunks):
            chunk.load_state_dict(state[f"model{i}"], strict=False)
        if optimizer is None:
            return
        for i, part in enumerate(optimizer.parts):
            part._set_main_param_and_optimizer_states = partial(_set_moments, part)
            part.load_state_dict(parts[i] | {"param_state": state[f"moments{i}"]})
        optimizer.count_from(state["updates"])


def _set_moments(part: Any, parameter: Any, tensors: dict[str, Any]) -> None:
    """megatron-core 0.16 looks for the step counter of torch's AdamW among the moments."""
    counter = {
        name: value
        for name, value in next(iter(part.optimizer.state.values())).items()
        if name == "step"
    }
    type(part)._set_main_param_and_optimizer_states(part, parameter, counter | tensors)


@contextlib.contextmanager
def _as_os_error(what: str) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:
        raise OSError(f"{what}: {str(next(iter(error.failures.values()))[0])[:300]}") from None
