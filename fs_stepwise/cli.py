"""The `fs-stepwise` command. Each subcommand imports what it needs, so `--help` is instant."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from fs_stepwise import __version__
from fs_stepwise.errors import StepwiseError


def main(arguments: Sequence[str] | None = None) -> int:
    parsed = _parser().parse_args(arguments)
    try:
        parsed.command(parsed)
    except (StepwiseError, OSError) as error:
        print(f"fs-stepwise: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(f"fs-stepwise: {str(interrupt) or 'interrupted'}", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fs-stepwise", description="Tune federated learning's hyperparameters inside one run."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="tune and train on the embedded engine")
    run.set_defaults(command=_run)

    sweep = commands.add_parser("sweep", help="train many constant settings and write their curves")
    sweep.set_defaults(command=_sweep)
    sweep.add_argument("--out", type=Path, required=True, help="a new CSV file for the curves")
    sweep.add_argument(
        "--trials", type=int, default=64, help="settings from the space (default 64)"
    )
    sweep.add_argument("--seeds", type=int, default=1, help="seeds for each setting (default 1)")
    sweep.add_argument("--workers", type=int, default=0, help="processes (default: one a core)")
    sweep.add_argument("--ray", default="", metavar="ADDRESS", help="use this Ray cluster instead")

    for command in (run, sweep):
        command.add_argument(
            "--cfg", required=True, metavar="FILE", help="a YAML config, or a preset such as digits"
        )
        command.add_argument(
            "overrides", nargs="*", metavar="KEY VALUE", help="values that replace the file's"
        )

    link = commands.add_parser("link", help="register the plugin in a FederatedScope checkout")
    link.set_defaults(command=_link)
    link.add_argument("checkout", type=Path)
    link.add_argument("--undo", action="store_true", help="remove the files that link added")

    report = commands.add_parser("report", help="redraw a run's report.html")
    report.set_defaults(command=_report)
    report.add_argument("folder", type=Path)
    return parser


def _run(arguments: argparse.Namespace) -> None:
    from fs_stepwise.config import load_config

    config = load_config(arguments.cfg, arguments.overrides)  # refuse it before importing torch
    from fs_stepwise.embedded import run

    run(config)


def _sweep(arguments: argparse.Namespace) -> None:
    from fs_stepwise.config import load_config
    from fs_stepwise.trials.sweep import sweep_to_file

    config = load_config(arguments.cfg, arguments.overrides)
    print(
        sweep_to_file(
            config,
            arguments.out,
            arguments.trials,
            arguments.seeds,
            arguments.workers,
            arguments.ray,
        )
    )


def _link(arguments: argparse.Namespace) -> None:
    from fs_stepwise.link import link, unlink

    print("\n".join((unlink if arguments.undo else link)(arguments.checkout)))


def _report(arguments: argparse.Namespace) -> None:
    from fs_stepwise.report.page import write_report
    from fs_stepwise.runs.journal import read_events, read_result

    folder = arguments.folder
    print(write_report(folder, read_events(folder), read_result(folder) or {}))
