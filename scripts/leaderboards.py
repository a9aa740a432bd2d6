"""The committed leaderboards. Runs that a folder already holds are not repeated.

    python scripts/leaderboards.py --data-root DIR tabular surrogate raw raw_all headline

headline  Compares `auto` with its rivals, on the tasks used in developing it and on the others.
"""

import shutil
import sys

import numpy as np
import pandas as pd
from common import DEVELOPMENT, ROOT, parser

from fs_stepwise import cli
from fs_stepwise.bench import ranking
from fs_stepwise.bench.board import read_board, read_runs
from fs_stepwise.report.markup import markdown

BUDGETS = ["R", "3R", "10R"]
FEW = "openml,gcn/cora,gcn/citeseer"
# Each step gives the mode, tasks, optimisers and budgets. The last one is what the board shows.
BOARDS = {
    "tabular": [("tabular", "all", "all", BUDGETS)],
    "surrogate": [("surrogate", "all", "all", BUDGETS)],
    "raw": [("raw", FEW, "rs,auto", ["5R"]), ("raw", FEW, "all", BUDGETS)],
    "raw_all": [("raw", "all", "rs,bohb,halving,auto", BUDGETS)],
}


def make(name, root, workers):
    folder, raw = ROOT / "leaderboard" / name, ROOT / "leaderboard" / "raw"
    if name == "raw_all" and raw.exists() and not folder.exists():  # 16 tasks' runs are the same
        shutil.copytree(raw, folder)
    for mode, tasks, optimisers, budgets in BOARDS[name]:
        options = {
            "mode": mode,
            "tasks": tasks,
            "optimizers": optimisers,
            "budget": ",".join(budgets),
        }
        options |= {"data-root": root, "out": folder, "workers": workers}
        if cli.main(["leaderboard", *(f"--{key}={value}" for key, value in options.items())]):
            sys.exit(1)


def ranked(name, by="rounds"):
    folder = ROOT / "leaderboard" / name
    runs = ranking.ranked(read_runs(folder), {**read_board(folder), "rank_by": by})
    return runs.assign(held_out=~runs.task.isin([*DEVELOPMENT, "cnn/femnist"]))


def standings():
    rows = []
    for name, by in (*((name, "rounds") for name in BOARDS), ("raw", "seconds")):
        runs = ranked(name, by)
        title = f"{name}{', by seconds' * (by == 'seconds')} ({runs.optimizer.nunique()})"
        for label, own in (
            ("all", runs),
            ("held out", runs[runs.held_out]),
            ("development", runs[~runs.held_out]),
        ):
            for measure, split in (("rank", "validation"), ("test_rank", "test")):
                row = {
                    "Board": title,
                    "Tasks": label,
                    "Loss": split,
                }
                for budget in BUDGETS:
                    means = own[own.budget == budget].groupby("optimizer")[measure].mean()
                    others = means.drop("auto")
                    row[budget] = f"{means['auto']:.2f} ({others.idxmin()} {others.min():.2f})"
                rows.append(row)
    return pd.DataFrame(rows)


def savings():
    runs, rows = ranked("raw"), []
    stored = read_runs(ROOT / "leaderboard" / "raw")
    rival = (
        runs.query("budget == '10R' and optimizer != 'auto'")
        .groupby("optimizer")["rank"]
        .mean()
        .idxmin()
    )
    for label, tasks in (("all", runs.task), ("held out", runs[runs.held_out].task)):
        own = stored[stored.task.isin(tasks)]
        for split in ("val_loss", "test_loss"):
            losses = own.pivot_table(split, "task", ["optimizer", "budget"], "median")
            multiples = {"R": 1, "3R": 3, "5R": 5, "10R": 10}
            enough = [
                np.where(losses["auto", b] <= losses[rival, "10R"], m, np.inf)
                for b, m in multiples.items()
            ]
            needed = np.min(enough, 0)
            epochs = own.pivot_table("local_epochs", "task", ["optimizer", "budget"])
            ratios = [(epochs["auto", b] / epochs[rival, b]).median() for b in BUDGETS]
            rows.append(
                {
                    "Tasks": f"{label} ({len(losses)})",
                    "Loss": split,
                    f"Budget to match {rival} at 10R": f"{np.median(needed):g}R",
                    "Tasks matched with 5R": int((needed <= 5).sum()),
                    "Tasks on which R matches rs at 5R": int(
                        (losses["auto", "R"] <= losses["rs", "5R"]).sum()
                    ),
                    f"Local work over {rival}'s": ", ".join(f"{ratio:.2f}" for ratio in ratios),
                }
            )
    return pd.DataFrame(rows)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("parts", nargs="+", choices=(*BOARDS, "headline"))
    arguments.add_argument("--workers", type=int, default=0)
    arguments = arguments.parse_args()
    for part in arguments.parts:
        if part == "headline":
            print(markdown(standings(), "{}"), markdown(savings(), "{}"), sep="\n\n")
        else:
            make(part, arguments.data_root, arguments.workers)


if __name__ == "__main__":
    main()
