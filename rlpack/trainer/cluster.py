"""Ray: the one place that starts it, and a group of workers that never hangs."""

import contextlib
import importlib
import logging
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from rlpack.actor.parallel import LOOPBACK

PLACEMENT_SECONDS, START_UP_SECONDS = 120, 600
LOCAL = LOOPBACK | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class WorkerLost(RuntimeError):
    """A worker died or is stuck. Starting over from a checkpoint may help."""


def is_local(address: str | None) -> bool:
    return address is None or address.startswith(("127.", "localhost"))


@contextlib.contextmanager
def private_environment() -> Iterator[None]:
    """Ray processes started within this stay on loopback and contact nothing.

    Ray asks the cloud metadata addresses where it runs, even with usage statistics off, unless
    its home folder holds a bootstrap config.
    """
    with tempfile.TemporaryDirectory(prefix="rlpack-home-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex()
        with mock.patch.dict(os.environ, LOCAL | {"HOME": home, "RAY_AUTH_TOKEN": token}):
            yield


@contextlib.contextmanager
def connect(address: str | None, slots: int) -> Iterator[Any]:
    """Join a cluster, or start a private one with room for `slots` workers, however few the cores."""
    own_home = os.environ.get("HOME", str(Path.home()))
    with (
        mock.patch.dict(os.environ, LOCAL if is_local(address) else {})
        if address
        else private_environment()
    ):
        import ray  # it reads the environment on import

        options: dict[str, Any] = {"_node_ip_address": "127.0.0.1"} if is_local(address) else {}
        if address is None:
            options |= {"include_dashboard": False, "num_cpus": slots}
        try:
            # A signal to our process group must not end Ray before the run is saved. Ray still dies with us.
            apart = partial(
                ray._private.services.ConsolePopen, start_new_session=sys.platform == "linux"
            )
            with mock.patch("ray._private.services.ConsolePopen", apart):
                context = ray.init(
                    address=address or "local", logging_level=logging.ERROR, **options
                )
            os.environ["HOME"] = own_home
            yield context
        finally:
            ray.shutdown()


class _Host:
    """A Ray actor that sets its environment before it imports torch."""

    def __init__(self, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        self.worker: Any = None

    def build(self, kind: str, *args: Any) -> None:
        module, name = kind.split(":")
        self.worker = getattr(importlib.import_module(module), name)(*args)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self.worker, method)(*args)

    def address(self) -> str:
        import ray

        return ray.util.get_node_ip_address()


class Workers:
    """Ray actors in bundles, each of which lies on one node."""

    def __init__(
        self, bundles: Sequence[int], address: str | None, gpus: bool | None, timeout: float
    ) -> None:
        import ray

        self.timeout, self.hosts = timeout, list[Any]()
        available = ray.cluster_resources()
        gpu = int(available.get("GPU", 0) > 0 if gpus is None else gpus)
        if gpu * sum(bundles) > available.get("GPU", 0) and address is None:
            raise ValueError(
                f"the layout needs {sum(bundles)} GPUs, but there are {available.get('GPU', 0):.0f}"
            )
        self.group = ray.util.placement_group(
            [{"CPU": n, "GPU": n * gpu} for n in bundles], strategy="PACK"
        )
        if not self.group.wait(min(PLACEMENT_SECONDS, timeout)):
            self.close()
            raise ValueError(
                f"the cluster has no room for bundles of {list(bundles)} workers: it has {available}"
            )
        environment = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} | (
            {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
        )
        if is_local(address):
            environment |= LOOPBACK | {"HOME": os.environ["HOME"]}
        for index, size in enumerate(bundles):
            placement = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
                self.group, index
            )
            host = ray.remote(_Host).options(
                num_cpus=1, num_gpus=gpu, scheduling_strategy=placement
            )
            self.hosts += [host.remote(environment) for _ in range(size)]

    def wait(self, calls: Sequence[Any], what: str) -> list[Any]:
        """The calls' results. One worker's failure ends the wait, since the others may be waiting for it."""
        import ray

        allowed = max(self.timeout, START_UP_SECONDS) if what == "start-up" else self.timeout
        deadline, pending = time.monotonic() + allowed, list(calls)
        try:
            while pending:
                done, pending = ray.wait(pending, timeout=1)
                ray.get(done)
                if pending and time.monotonic() > deadline:
                    raise WorkerLost(
                        f"{what} is stuck: it took over {allowed:g} s (trainer.timeout_seconds)"
                    )
            return ray.get(list(calls))
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, ValueError | OSError):
                raise (ValueError if isinstance(error.cause, ValueError) else OSError)(
                    str(error.cause)
                ) from error
            # A rank often reports a broken connection before Ray reports that its peer has died.
            raise WorkerLost(f"{what} failed: {error}") from error
        except ray.exceptions.RayError as error:
            raise WorkerLost(
                f"a worker died during {what}: {str(error).splitlines()[0]}"
            ) from error

    def close(self) -> None:
        import ray

        for host in self.hosts:
            ray.kill(host)
        ray.util.remove_placement_group(self.group)
