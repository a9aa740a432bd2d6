"""Rank the policies on tables and digits, each with one run's budget. Writes leaderboard/.

python scripts/policies.py --data-root DIR     # about 5 CPU minutes; resumable
"""

import contextlib
import statistics
from functools import partial

import numpy as np
from common import OPENML, ROOT, Results, parser, print_table, spread, workload
from scipy.stats import rankdata

from fs_stepwise import load_config, sweep
from fs_stepwise.config import read_options
from fs_stepwise.embedded import make_engine, make_plan, step_together
from fs_stepwise.searchers import make_searcher
from fs_stepwise.space import load_space

ROUNDS, SEEDS, CONSTANTS = 81, (11, 12, 13), 32
DEVELOPED_ON = ("credit-g", "vehicle", "car", "digits")
METHODS = {
    "auto": "`auto`",
    "paper": "`paper`",
    "random": "`fixed` with a random setting",
    "recommended": "`fixed` with the setting that `auto` recommends (a second run)",
}


def measure(root, data):
    preset, paths = workload(root, data)
    sizes = {"data.splits": [0.6, 0.2, 0.2], "model.hidden": 32, "federate.total_round_num": ROUNDS}
    config = load_config(preset, {**paths, **sizes, "eval.split": ["val"], "stepwise.threads": 1})
    options, space = read_options(config), load_space("default")
    engine, scores = make_engine(options), {}

    def runs(method, policy, settings):
        changes = [
            {"seed": seed, "stepwise.policy": policy, **values}
            for seed, values in zip(SEEDS, settings)
        ]
        clocks = [make_plan({**options, **change}, engine).clock() for change in changes]
        step_together(engine, clocks)
        ends = [clock.coordinator for clock in clocks]
        scores[method] = {
            key: [end.referee.scores[key] for end in ends] for key in ("val_loss", "test_loss")
        }
        scores[method]["epochs"] = [
            end.ledger.samples / sum(engine.population.train) / ROUNDS for end in ends
        ]
        return [{key: end.policy.setting.value(key) for key in space} for end in ends]

    runs("recommended", "fixed", runs("auto", "auto", [{}] * len(SEEDS)))
    runs("paper", "paper", [{}] * len(SEEDS))
    runs("random", "fixed", [make_searcher("random", space, seed).ask() for seed in SEEDS])
    searcher = make_searcher("random", space, 0)
    curves = sweep(config, [searcher.ask() for _ in range(CONSTANTS)], SEEDS[:1], workers=1)
    return {"scores": scores, "best_constant": curves.val_loss.min()}


def summary(rows):
    def ranks(key):
        return np.mean(
            [rankdata([row["scores"][m][key] for m in METHODS], axis=0) for row in rows], (0, 2)
        )

    table = []
    for (method, label), on_val, on_test in zip(
        METHODS.items(), ranks("val_loss"), ranks("test_loss")
    ):
        own = [row["scores"][method] for row in rows]
        ratios = np.array(
            [np.divide(s["val_loss"], row["best_constant"]) for s, row in zip(own, rows)]
        )
        epochs = statistics.mean(value for scores in own for value in scores["epochs"])
        table.append(
            [
                label,
                spread(np.median(ratios, 0).tolist()),
                f"{on_val:.2f}",
                f"{on_test:.2f}",
                f"{epochs:.1f}",
            ]
        )
    print_table(
        ["Method", "Loss ratio", "Rank, validation", "Rank, test", "Local epochs a round"], table
    )


def main():
    arguments = parser(__doc__)
    arguments.set_defaults(results=ROOT / "leaderboard")
    arguments = arguments.parse_args()
    results = Results(arguments.results, "policies")
    rows = [
        results.get(partial(measure, arguments.data_root, data), data=data)
        for data in (*OPENML, "digits")
    ]
    with (
        (arguments.results / "policies.md").open("w", encoding="utf-8") as page,
        contextlib.redirect_stdout(page),
    ):
        print("# Policies on tables and digits\n\n[Method](README.md).\n")
        for title, seen in (("Held out", False), ("Used in developing `auto`", True)):
            chosen = [row for row in rows if (row["data"] in DEVELOPED_ON) == seen]
            print(f"## {title}: {', '.join(row['data'] for row in chosen)}\n")
            summary(chosen)


if __name__ == "__main__":
    main()
