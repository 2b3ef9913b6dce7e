"""Ray actors that host workers, and waiting for them in a way that never hangs."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate

from rlpack.actor.parallel import LOOPBACK
from rlpack.errors import RlpackError, SettingError, WorkerError, WorkerLostError
from rlpack.trainer.cluster import is_local

PLACEMENT_SECONDS = 120
POLL_SECONDS = 1
# A worker that does not answer on its spare thread in this time is not going to.
ANSWER_SECONDS = 10
SPARE_THREAD = "spare"


def _send_tensors_as_safetensors() -> None:
    """Once Megatron 0.21 is imported beside torch 2.16, no tensor can be unpickled."""
    import ray
    from safetensors.torch import load, save
    from torch import Tensor

    ray.util.register_serializer(
        Tensor,
        serializer=lambda tensor: save({"": tensor.detach().contiguous()}),
        deserializer=lambda data: load(data)[""],
    )


class _Host:
    """A Ray actor that sets its environment before its worker first uses a device."""

    def __init__(self, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        _send_tensors_as_safetensors()
        self.worker: Any = None

    def build(self, kind: Callable[..., Any], *args: Any) -> None:
        self.worker = kind(*args)

    def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return method(self.worker, *args, **kwargs)

    def address(self) -> str:
        import ray

        return ray.util.get_node_ip_address()


@dataclass(frozen=True)
class Call[Result]:
    """A call that is under way."""

    reference: Any


@dataclass(frozen=True)
class Remote[Worker]:
    """A worker in another process. Its methods are named by reference, so calls are typed."""

    host: Any

    def build(self, kind: Callable[..., Worker], *args: Any) -> Call[None]:
        """Make the worker."""
        return Call(self.host.build.remote(kind, *args))

    def call[**Arguments, Result](
        self,
        method: Callable[Concatenate[Worker, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Call[Result]:
        """Start a method, after those that were started before."""
        return Call(self.host.call.remote(method, *args, **kwargs))

    def call_aside[**Arguments, Result](
        self,
        method: Callable[Concatenate[Worker, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Call[Result]:
        """Start a method on a spare thread, even if the worker is waiting in a collective."""
        spare = self.host.call.options(concurrency_group=SPARE_THREAD)
        return Call(spare.remote(method, *args, **kwargs))

    def address(self) -> Call[str]:
        """That of the worker's node. The spare thread answers."""
        return Call(self.host.address.options(concurrency_group=SPARE_THREAD).remote())


class Hosts:
    """Ray actors in bundles, each of which lies on one node.

    Args:
        bundles: The number of hosts in each.
        address: `ray.address`.
        gpus: Whether each host gets a GPU. None: if the cluster has any.
        timeout: The seconds after which a phase counts as stuck.

    Raises:
        SettingError: The cluster has no room for them.
    """

    def __init__(
        self, bundles: Sequence[int], address: str | None, gpus: bool | None, timeout: float
    ) -> None:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        _send_tensors_as_safetensors()
        self.timeout = timeout
        self.remotes: list[Remote[Any]] = []
        resources = ray.cluster_resources()
        cluster_gpus = resources.get("GPU", 0)
        gpus_each = int(cluster_gpus > 0 if gpus is None else gpus)
        # Someone else's cluster may still grow.
        if address is None and gpus_each * sum(bundles) > cluster_gpus:
            raise SettingError(
                f"the layout needs {sum(bundles)} GPUs, but there are {cluster_gpus:.0f}"
            )

        wanted = [{"CPU": size, "GPU": size * gpus_each} for size in bundles]
        self._group = ray.util.placement_group(wanted, strategy="PACK")
        if not self._group.wait(min(PLACEMENT_SECONDS, timeout)):
            self.close()
            raise SettingError(
                f"the cluster has no room for bundles of {list(bundles)} workers: "
                f"it has {resources}"
            )

        environment = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}  # Megatron's overlap relies on it
        if not gpus_each:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        if is_local(address):  # Ray's own home is a private one, without the user's model cache
            environment |= LOOPBACK | {"HOME": os.environ["HOME"]}
        actor_class = ray.remote(concurrency_groups={SPARE_THREAD: 1})(_Host)
        for index, size in enumerate(bundles):
            placed = actor_class.options(
                num_cpus=1,
                num_gpus=gpus_each,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
            )
            self.remotes += [Remote(placed.remote(environment)) for _ in range(size)]

    def wait[Result](
        self, calls: Sequence[Call[Result]], phase: str, seconds: float | None = None
    ) -> list[Result]:
        """The calls' results. One failure ends the wait, since others may be waiting for that one.

        Raises:
            WorkerLostError: A worker died, or took over `seconds`, by default the timeout.
            WorkerError: A worker raised, or ran out of memory.
            RlpackError: A worker raised one of rlpack's own.
        """
        import ray

        seconds = seconds or self.timeout
        deadline = time.monotonic() + seconds
        references = [call.reference for call in calls]
        pending = references
        try:
            while pending:
                done, pending = ray.wait(pending, timeout=POLL_SECONDS)
                ray.get(done)
                if pending and time.monotonic() > deadline:
                    raise WorkerLostError(
                        f"{phase} is stuck: it took over {seconds:g} s (trainer.timeout_seconds)"
                    )
            return ray.get(references)
        except ray.exceptions.RayTaskError as error:
            raise self._explain(error, phase) from error
        except ray.exceptions.OutOfMemoryError as error:
            raise WorkerError(f"a worker ran out of memory during {phase}: {error}") from error
        except ray.exceptions.RayError as error:
            summary = str(error).splitlines()[0]
            raise WorkerLostError(f"a worker died during {phase}: {summary}") from error

    def answer(self, remotes: Sequence[Remote[Any]]) -> bool:
        """Whether all these workers are alive and not frozen."""
        import ray

        try:
            ray.get([remote.address().reference for remote in remotes], timeout=ANSWER_SECONDS)
        except ray.exceptions.RayError:
            return False
        return True

    def close(self) -> None:
        """End the workers."""
        import ray

        for remote in self.remotes:
            ray.kill(remote.host)
        ray.util.remove_placement_group(self._group)

    def _explain(self, error: Any, phase: str) -> RlpackError:
        import torch.distributed as dist

        if isinstance(error.cause, RlpackError):
            return error.cause
        # A rank often reports a broken connection before Ray reports that its peer has died.
        if isinstance(error.cause, dist.DistError) or not self.answer(self.remotes):
            return WorkerLostError(f"a worker was lost during {phase}: {error.cause}")
        return WorkerError(f"a worker failed during {phase}:\n{error.traceback_str}")
