"""One SGLang server: starting it, and its HTTP calls."""

import http.client
import json
import os
import secrets
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import torch

from rlpack.errors import SettingError, WorkerError, WorkerLostError
from rlpack.rollout.engine import EngineSpec

HOST = "127.0.0.1"
POLL_SECONDS = 0.5
LOG_LINES = 20
REFUSED_KEY = (401, 403)

# Ray ends a worker with SIGKILL, which leaves it no time to end its server. So a watcher waits for
# the worker's pipe to close, then removes the scratch folder and ends the server's own session.
# The outer brackets keep it from being the server's child, all of which a failing server ends.
WATCHED = 'exec 3<&0; ( (read -r _ <&3; rm -rf -- "$0"; kill -s KILL 0) & ); exec "$@" </dev/null'

ENVIRONMENT = {"SGLANG_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo", "DO_NOT_TRACK": "1"}
CPU_ENVIRONMENT = {"TORCHDYNAMO_DISABLE": "1"}
CPU_ARGUMENTS = (
    *("--device", "cpu"),
    *("--attention-backend", "torch_native"),
    *("--sampling-backend", "pytorch"),
    *("--max-total-tokens", "32768"),
    "--disable-overlap-schedule",
)
SHARED_GPU_ARGUMENTS = ("--enable-memory-saver", *("--mem-fraction-static", "0.7"))


class Server:
    """A server that is running.

    Args:
        address: Its URL.
        key: Sent with every call.
        timeout: The seconds that a call may take.
    """

    def __init__(self, address: str, key: str | None, timeout: float) -> None:
        self.address = address.rstrip("/")
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        self._timeout = timeout
        # A proxy from the environment would be shown the key, and could not reach loopback.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST the body, or GET without one, and return the answer.

        Raises:
            SettingError: The server refuses the key.
            WorkerError: It refuses the call.
            WorkerLostError: It does not answer.
        """
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.address}/{path}", data, self._headers)
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            if error.code in REFUSED_KEY:
                raise SettingError(f"SGLang at {self.address} refuses the key") from None
            answer = error.read().decode(errors="replace")
            kind = (
                WorkerLostError
                if error.code >= http.HTTPStatus.INTERNAL_SERVER_ERROR
                else WorkerError
            )
            raise kind(f"SGLang at {self.address} failed on {path}: {answer}") from None
        except (OSError, http.client.HTTPException) as error:
            raise WorkerLostError(f"SGLang at {self.address} does not answer: {error}") from None


class OwnServer(Server):
    """A server on loopback with a new key, which lives as long as this process.

    Args:
        spec: Of the engine.
        model: The folder that it starts from.
        scratch: A private folder, which is removed when the server ends.

    Raises:
        WorkerError: It ended, or was not ready in time. The message has the end of its log.
    """

    def __init__(self, spec: EngineSpec, model: Path, scratch: Path) -> None:
        options = spec.server
        port = _free_port()
        key = f"key-{secrets.token_hex()}"
        super().__init__(f"http://{HOST}:{port}", key, options.timeout)
        # Other users can read a command line.
        secret_settings = scratch / "server.yaml"
        secret_settings.write_text(json.dumps({"api-key": key, "admin-api-key": key}))

        on_gpu = torch.cuda.is_available()
        command = [options.python or sys.executable, "-m", "sglang.launch_server"]
        command += ["--model-path", str(model), "--dtype", str(spec.dtype).removeprefix("torch.")]
        command += ["--grammar-backend", "none", "--skip-server-warmup"]
        environment = os.environ | ENVIRONMENT
        if not on_gpu:
            command += CPU_ARGUMENTS
            environment |= CPU_ENVIRONMENT
        elif options.shares_device:
            command += SHARED_GPU_ARGUMENTS
        command += options.arguments
        command += ["--host", HOST, "--port", str(port), "--config", str(secret_settings)]

        self._log = options.run_folder / f"sglang-{socket.gethostname()}-{port}.log"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                ["sh", "-c", WATCHED, str(scratch), *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
        self._wait_until_ready(time.monotonic() + options.timeout)

    def close(self) -> None:
        """End the server."""
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._process.wait()

    def _wait_until_ready(self, deadline: float) -> None:
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                self.call("model_info")
                return
            except WorkerLostError:
                time.sleep(POLL_SECONDS)
        self.close()
        ending = self._log.read_text(errors="replace").splitlines()[-LOG_LINES:]
        raise WorkerError("\n".join([f"SGLang did not start. {self._log} ends:", *ending]))


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]
