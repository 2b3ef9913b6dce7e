"""`rlpack train`."""

import argparse
from pathlib import Path
from typing import Any

EXAMPLE = "example: rlpack train algorithm=grpo model.name=Qwen/Qwen3-0.6B data.path=prompts.jsonl"


def add_parser(commands: Any) -> None:
    """Declare the command and its arguments."""
    parser = commands.add_parser("train", help="start or resume a run", epilog=EXAMPLE)
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="with none, a tiny model learns a built-in task",
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="a YAML file of settings")
    parser.add_argument("--show", action="store_true", help="print every setting and stop")
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> None:
    """Train, or with `--show` only print the settings."""
    from rlpack.trainer import config

    settings = config.load(options.overrides, options.config)
    if options.show:
        for key, value, _ in config.leaves(settings):
            print(f"{key}={'null' if value is None else value}")
        return

    from rlpack.trainer.loop import train

    train(settings)
