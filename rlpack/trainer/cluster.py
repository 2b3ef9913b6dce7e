"""The one place that starts Ray."""

import contextlib
import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rlpack.actor.parallel import LOOPBACK
from rlpack.ops.patching import environment_with, replaced

LOCAL = LOOPBACK | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def is_local(address: str | None) -> bool:
    """Whether `ray.address` means a cluster on this machine's loopback."""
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
        with environment_with(LOCAL | {"HOME": home, "RAY_AUTH_TOKEN": token}):
            yield


@contextlib.contextmanager
def connect(address: str | None, slots: int, logical_gpus: int | None = None) -> Iterator[Any]:
    """Join a cluster, or start a private one with room for `slots` workers, whatever the cores.

    A private one offers the machine's GPUs, unless `logical_gpus` says how many to pretend.
    """
    own_home = os.environ.get("HOME", str(Path.home()))
    options: dict[str, Any] = {"logging_level": logging.ERROR}
    if is_local(address):
        options["_node_ip_address"] = "127.0.0.1"
    if address is None:
        options |= {"include_dashboard": False, "num_cpus": slots, "num_gpus": logical_gpus}
        environment = private_environment()
    else:
        environment = environment_with(LOCAL if is_local(address) else {})

    with environment:
        import ray  # it reads the environment on import

        # A signal to our process group must not end Ray before the run is saved. On Linux, Ray's
        # processes still die with this one.
        services = ray._private.services
        in_own_session = partial(services.ConsolePopen, start_new_session=sys.platform == "linux")
        try:
            with replaced(services, "ConsolePopen", in_own_session):
                context = ray.init(address=address or "local", **options)
            os.environ["HOME"] = own_home
            yield context
        finally:
            ray.shutdown()
