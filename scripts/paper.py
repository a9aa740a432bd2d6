"""The experiments of the step-wise paper (arXiv 2411.12244), with `auto` beside its methods.

    python scripts/paper.py --data-root DIR full     # the paper's size; it needs a GPU for days
    python scripts/paper.py --data-root DIR small    # about 20 CPU minutes

Each method gets the same rounds. Random search divides them among five whole, synchronous runs.
"""

from functools import partial
from pathlib import Path

import numpy as np
from common import Results, parser, print_table, run_preset, spread

from fs_stepwise.report.drawing import as_svg, grid
from fs_stepwise.runs.journal import read_events

SEEDS = (1, 2, 3)
METHODS = {
    "Random search": {"stepwise.policy": "search", "stepwise.searcher": "random"},
    "paper, Optuna": {"stepwise.policy": "paper"},
    "paper, Ray Tune": {"stepwise.policy": "paper", "stepwise.searcher": "ray"},
    "auto": {},
}
# The data and its clients; in the small size, the cohort and the rounds.
CASES = {("femnist", 200): (5, 30), ("femnist", 20): (5, 30), ("cifar10", 50): (3, 20)}
SPACE = """\
train.optimizer.lr: {{type: float, lower: 1.0e-5, upper: 0.1, log: true}}
train.optimizer.weight_decay: {{type: float, lower: 1.0e-5, upper: 0.1, log: true}}
train.local_update_steps: {{type: int, lower: 1, upper: {epochs}}}
"""


def measure(root, data, folder, overrides):
    figures = run_preset(root, data, folder, overrides)
    evaluations = [event for event in read_events(folder) if event["event"] == "evaluation"]
    return {**figures, "curve": [(entry["rounds"], entry["val_acc"]) for entry in evaluations]}


@as_svg
def curves(runs):
    figure, (axes,) = grid(1, len(CASES), 2.6)
    for plot, case in zip(axes, CASES):
        for method in METHODS:
            own = [np.array(run["curve"], float).T for run in runs[case, method]]
            rounds = own[0][0]
            lines = 100 * np.array([np.interp(rounds, *curve) for curve in own])
            plot.plot(rounds, lines.mean(0), label=method)
            plot.fill_between(rounds, lines.min(0), lines.max(0), alpha=0.15)
        plot.set(xlabel="rounds charged", title="{}, {} clients".format(*case))
    axes[0].set_ylabel("validation accuracy, %")
    axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5))
    figure.subplots_adjust(top=0.9, right=0.82)
    return figure


def main():
    arguments = parser(__doc__)
    arguments.add_argument("size", choices=("small", "full"))
    arguments.add_argument("--outdir", type=Path, default=Path("exp"), help="for the run folders")
    arguments = arguments.parse_args()
    small, results = arguments.size == "small", Results(arguments.results, "paper")
    space = arguments.outdir / f"paper_{arguments.size}.yaml"
    space.parent.mkdir(parents=True, exist_ok=True)
    space.write_text(SPACE.format(epochs=3 if small else 10))
    runs = {}
    for (data, clients), (cohort, rounds) in CASES.items():
        values = {"federate.client_num": clients, "stepwise.space": str(space), "eval.freq": 5}
        if small:
            values |= {"federate.sample_client_num": cohort, "federate.total_round_num": rounds}
            values |= {"model.hidden": 128, "stepwise.precision": "auto", "use_gpu": False}
        for number, (method, own) in enumerate(METHODS.items()):
            for seed in SEEDS:
                key = {"size": arguments.size, "data": data, "clients": clients, "seed": seed}
                folder = arguments.outdir / "_".join(map(str, ("paper", number, *key.values())))
                run = partial(
                    measure, arguments.data_root, data, folder, values | own | {"seed": seed}
                )
                runs.setdefault(((data, clients), method), []).append(
                    results.get(run, **key, method=method)
                )
    rows = []
    for ((data, clients), method), own in runs.items():
        usual = runs[(data, clients), "Random search"]
        times = [a["virtual_seconds"] / b["virtual_seconds"] for a, b in zip(own, usual)]
        accuracy = spread([run["test_acc"] for run in own], ".1f", 100)
        rows.append([f"{data}, {clients}", method, accuracy, spread(times)])
    print_table(["Data, clients", "Method", "Test accuracy, %", "Time over random search's"], rows)
    (arguments.results / f"paper_{arguments.size}.svg").write_text(curves(runs))


if __name__ == "__main__":
    main()
