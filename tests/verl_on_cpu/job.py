"""verl's real `main_ppo` on a CPU. Usage: python -m tests.verl_on_cpu.job [verl's overrides]."""

import os
import socket
from pathlib import Path

from rlpack.trainer.cluster import connect

DP = 2
CPU_SLOTS = 32  # verl reserves several for each of its actors


def reward(solution_str, extra_info, **_):
    """Every third prompt pays all its responses alike, which leaves them no advantage."""
    return 1.0 if extra_info["index"] % 3 == 0 else solution_str.count("7") / 3


def main():
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"]:
        raise SystemExit(f"only loopback may exist, as under `make verl-job`: {interfaces}")
    os.environ.update(
        PYTHONPATH=str(Path(__file__).parents[2]),
        VERL_USE_EXTERNAL_MODULES="tests.verl_on_cpu.plugin",
        TRANSFER_QUEUE_ENABLE="1",
        HF_HUB_OFFLINE="1",
    )
    with connect(None, CPU_SLOTS, logical_gpus=DP):
        from verl.trainer import main_ppo

        main_ppo.main()


if __name__ == "__main__":
    main()
