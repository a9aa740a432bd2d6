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
    _add_workers(sweep)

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

    _add_table(commands.add_parser("table", help="build, import or assess FedHPO-B's tables"))
    _add_leaderboard(commands.add_parser("leaderboard", help="rank optimisers on FedHPO-B"))

    report = commands.add_parser("report", help="redraw a run's or a leaderboard's report.html")
    report.set_defaults(command=_report)
    report.add_argument("folder", type=Path)
    return parser


def _add_workers(command: argparse.ArgumentParser) -> None:
    command.add_argument("--workers", type=int, default=0, help="processes (default: one a core)")
    command.add_argument(
        "--ray", default="", metavar="ADDRESS", help="use this Ray cluster instead"
    )


def _add_tasks(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--tasks",
        type=_names,
        default="all",
        help="such as lr/31@openml,gcn/cora; or all (default), openml, lr, mlp, gcn, bert",
    )
    _add_choice(command, "--algorithm", ("avg", "opt"), "FedAvg or FedOpt")


def _add_training(command: argparse.ArgumentParser) -> None:
    _add_choice(command, "--profile", ("cpu", "full"), "cut down, or at upstream's sizes")
    command.add_argument(
        "--data-root", type=Path, default="data", help="holds the data, or gets the downloads"
    )
    _add_workers(command)


def _add_choice(
    command: argparse.ArgumentParser, flag: str, known: Sequence[str], text: str
) -> None:
    command.add_argument(
        flag, type=str.lower, choices=known, default=known[0], help=f"{text} (default {known[0]})"
    )


def _add_table(table: argparse.ArgumentParser) -> None:
    actions = table.add_subparsers(required=True, metavar="ACTION")
    build = actions.add_parser("build", help="train every setting on a task's grid")
    build.set_defaults(command=_build)
    _add_tasks(build)
    _add_training(build)
    convert = actions.add_parser("import", help="convert FedHPO-Bench's tabular.csv.gz files")
    convert.set_defaults(command=_import)
    convert.add_argument("source", type=Path, help="such a file, or any folder above it")
    for command in (build, convert):
        command.add_argument("--out", type=Path, required=True, help="a folder of tables")
    assess = actions.add_parser("surrogate", help="test a table's surrogate on held-out settings")
    assess.set_defaults(command=_assess)
    _add_tasks(assess)
    assess.add_argument("--tables", type=Path, help="a folder of tables (default: ours)")


def _add_leaderboard(board: argparse.ArgumentParser) -> None:
    board.set_defaults(command=_leaderboard)
    board.add_argument(
        "--out", type=Path, required=True, help="a new leaderboard, or one to add to"
    )
    _add_choice(board, "--mode", ("tabular", "surrogate", "raw"), "look up, predict or train")
    _add_tasks(board)
    board.add_argument(
        "--optimizers",
        type=_names,
        default="quick",
        help="such as rs,bohb,mine.py; or quick (default), all",
    )
    board.add_argument("--seeds", type=int, default=5, help="how many (default 5)")
    board.add_argument(
        "--budget",
        type=_names,
        default="R,3R,10R",
        metavar="ROUNDS",
        help="rounds, or multiples of the top rung (default R,3R,10R)",
    )
    board.add_argument("--sample-rate", type=float, default=1.0, help="of clients (default 1)")
    _add_choice(board, "--charge", ("resume", "restart"), "new rounds only, or from round zero")
    _add_choice(board, "--rank-by", ("rounds", "seconds"), "what the budget limits")
    board.add_argument("--tables", type=Path, help="a folder of tables (default: ours)")
    _add_training(board)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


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


def _build(arguments: argparse.Namespace) -> None:
    from fs_stepwise.bench.tasks import find_task, task_names

    names = task_names(arguments.tasks)
    from fs_stepwise.bench.build import build_table

    for name in names:
        task = find_task(name, arguments.profile, arguments.algorithm)
        print(
            build_table(task, arguments.data_root, arguments.out, arguments.workers, arguments.ray)
        )


def _import(arguments: argparse.Namespace) -> None:
    from fs_stepwise.bench.upstream import import_tables

    for path in import_tables(arguments.source, arguments.out):
        print(path)


def _assess(arguments: argparse.Namespace) -> None:
    from fs_stepwise.bench.assessment import assessment
    from fs_stepwise.bench.tasks import task_names

    names = task_names(arguments.tasks, bool(arguments.tables))
    print(assessment(names, arguments.algorithm, arguments.tables))


def _leaderboard(arguments: argparse.Namespace) -> None:
    from fs_stepwise.bench.board import run_board
    from fs_stepwise.bench.contest import Rules
    from fs_stepwise.bench.publish import publish
    from fs_stepwise.bench.tasks import task_names

    rules = Rules(
        *(arguments.mode, arguments.algorithm, arguments.profile),
        *(arguments.sample_rate, arguments.charge),
        tables=str(arguments.tables.resolve()) if arguments.tables else "",
        data_root=str(arguments.data_root.resolve()),
    )
    run_board(
        *(arguments.out, rules, task_names(arguments.tasks, bool(arguments.tables))),
        *(arguments.optimizers, arguments.seeds, arguments.budget, arguments.rank_by),
        *(arguments.workers, arguments.ray),
    )
    print(publish(arguments.out))


def _report(arguments: argparse.Namespace) -> None:
    if (arguments.folder / "board.json").exists():
        from fs_stepwise.bench.publish import publish

        print(publish(arguments.folder))
        return
    from fs_stepwise.report.page import write_report
    from fs_stepwise.runs.journal import read_events, read_result

    folder = arguments.folder
    print(write_report(folder, read_events(folder), read_result(folder) or {}))
