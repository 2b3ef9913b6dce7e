"""`rlpack train` as a user starts it."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil


class Run:
    def __init__(self, folder, *settings, **popen):
        self.folder, self.log = folder, folder.with_suffix(".log")
        command = [
            sys.executable,
            "-m",
            "rlpack",
            "train",
            f"trainer.output_dir='{folder}'",
            *settings,
        ]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, start_new_session=True, **popen
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def metrics(self):
        file = self.folder / "metrics.jsonl"
        lines = file.read_text().splitlines(keepends=True) if file.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def until(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.002)  # a tiny model's save is over within hundredths of a second

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def signal_group(self, number):
        os.killpg(self.process.pid, number)

    def finish(self, code=0):
        assert self.process.wait(600) == code, self.log.read_text()
        return self.metrics


def train(folder, *settings, code=0, **popen):
    with Run(folder, *settings, **popen) as run:
        return run.finish(code)


def workers(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * "".join(process.cmdline()).startswith("ray::_Host")
    return found


def survivors(processes):
    alive = psutil.wait_procs(processes, timeout=5)[1]
    for _ in range(60):
        with contextlib.suppress(psutil.NoSuchProcess):
            if not (
                alive := [p for p in alive if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
            ):
                break
        time.sleep(0.5)
    return alive


def trace(metrics):
    return [
        row[key]
        for row in metrics
        for key in ("step", "reward_mean", "response_length", "grad_norm")
    ]
