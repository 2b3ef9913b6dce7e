"""The command line. Each command imports only what it needs, so that --help is instant."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from rlpack import __version__

FORMATS = {"fp8": "fp8_block", "fp8_ct": "fp8_block_ct"} | {
    f: f for f in ("bf16", "fp32", "mxfp8", "mxfp4", "nvfp4")
}


def _train(options: argparse.Namespace) -> None:
    from rlpack.trainer import config

    settings = config.load(options.overrides, options.config)
    if options.show:
        sys.stdout.write(
            "".join(
                f"{key}={'null' if x is None else x}\n" for key, x, _ in config.leaves(settings)
            )
        )
        return
    from rlpack.trainer.cluster import WorkerLost
    from rlpack.trainer.loop import train

    try:
        train(settings)
    except WorkerLost as error:
        sys.exit(f"rlpack: error: {error}")


def _export(options: argparse.Namespace) -> None:
    from rlpack.trainer.exporting import export_run

    export_run(options.run, options.target, FORMATS[options.format], options.step)
    print(f"wrote {options.target}")


def _inspect(options: argparse.Namespace) -> None:
    from rlpack.cli.inspect import inspect

    print(inspect(**{name: value for name, value in vars(options).items() if name != "command"}))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rlpack", description="Sequence packing for LLM reinforcement learning."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    example = (
        "example: rlpack train algorithm=grpo model.name=Qwen/Qwen3-0.6B data.path=prompts.jsonl"
    )
    train = commands.add_parser("train", help="run or resume PPO or GRPO", epilog=example)
    train.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="with none, a tiny model learns a built-in task",
    )
    train.add_argument("--config", type=Path, metavar="FILE", help="a YAML file of settings")
    train.add_argument("--show", action="store_true", help="print every setting and stop")
    train.set_defaults(command=_train)

    inspect = commands.add_parser("inspect", help="see what packing would save on your rollouts")
    inspect.add_argument(
        "rollouts", type=Path, help="JSONL, JSON, Parquet or CSV, with text or token ids"
    )
    inspect.add_argument(
        "--model", help="a name or folder, for its tokenizer and shape; no weights are loaded"
    )
    inspect.add_argument("--prompt-column")
    inspect.add_argument("--response-column")
    inspect.add_argument(
        "--max-tokens", type=int, help="rows of a micro-batch (default 8192, or the longest sample)"
    )
    inspect.add_argument(
        "--recipe", default="blockwise", help="the FP8 alignment (default blockwise)"
    )
    for axis in "dp", "tp", "cp":
        inspect.add_argument(f"--{axis}", type=int, default=1)
    inspect.add_argument(
        "--picture", type=Path, help="where to draw the micro-batches (default NAME-packing.png)"
    )
    inspect.set_defaults(command=_inspect)

    export = commands.add_parser("export", help="write a run's actor as a Hugging Face folder")
    export.add_argument("run", type=Path, help="the run's output folder")
    export.add_argument("target", type=Path, help="a new or empty folder")
    export.add_argument("--format", default="bf16", choices=FORMATS)
    export.add_argument("--step", type=int, help="default: the last checkpoint")
    export.set_defaults(command=_export)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and (options.command is not _train or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # overrides on both sides of an option
        options.overrides += rest
    log = logging.getLogger("rlpack")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    try:
        options.command(options)
    except (ValueError, OSError) as error:
        sys.exit(f"rlpack: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
