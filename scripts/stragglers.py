"""Groups against synchronous FedAvg, over-selection and FedBuff, in virtual time.

    python scripts/stragglers.py --data-root DIR femnist     # about 2 CPU hours; resumable
    python scripts/stragglers.py --data-root DIR cifar10

The learning rate is chosen by synchronous FedAvg's validation accuracy. Each rival's own
settings are chosen by its time to the target on the first seed, which favours the rival.
"""

from common import Results, parser, print_table, spread
from straggler_runs import Bench, time_to

ROUNDS = {"femnist": 100, "cifar10": 40}
SEEDS = {"femnist": (1, 2, 3), "cifar10": (1,)}
RATES = {"femnist": (0.05, 0.1), "cifar10": (0.05,)}
RIVALS = {
    "femnist": {
        "fedbuff": [
            {"buffer": size, "discount": power}
            for size, power in ((5, 0.5), (10, 0.0), (2, 1.0), (10, 0.5))
        ],
        "overselection": [{"factor": 1.5}, {"factor": 2.5}],
    },
    "cifar10": {"fedbuff": [{"buffer": 3, "discount": 0.5}], "overselection": [{"factor": 1.5}]},
}
SPEEDS = ("related", "unrelated")


class Comparison:
    def __init__(self, root, results, data):
        self.bench, self.results, self.data = Bench(root, data, ROUNDS[data]), results, data
        self.lr = max(
            RATES[data], key=lambda lr: self.run("sync", "unrelated", 1, lr=lr)["val_acc"]
        )

    def run(self, method, speeds, seed, stop=(), **knobs):
        def measure():
            return self.bench.train(self.bench.clock(method, speeds, seed, **knobs), *stop)

        key = {"data": self.data, "method": method, "speeds": speeds, "seed": seed, "knobs": knobs}
        return self.results.get(measure, **key)

    def sync(self, speeds, seed):
        run = self.run("sync", "unrelated", seed, lr=self.lr)
        return {**run, "curve": self.bench.retimed(run["curve"], speeds, seed)}

    def speed_up(self, method, speeds, seed, **knobs):
        """Return how many times sooner than synchronous FedAvg the method reaches the target."""
        sync = self.sync(speeds, seed)
        target = 0.95 * sync["val_acc"]
        slow = time_to(sync["curve"], target)
        stop = () if method == "groups" else (target, slow)  # a rival is judged on time alone
        return slow / time_to(
            self.run(method, speeds, seed, stop, lr=self.lr, **knobs)["curve"], target
        )

    def groups_row(self, speeds):
        gains, whole, changes = [], [], []
        for seed in SEEDS[self.data]:
            gains.append(self.speed_up("groups", speeds, seed))
            runs = self.sync(speeds, seed), self.run("groups", speeds, seed, lr=self.lr)
            whole.append(runs[0]["curve"][-1][1] / runs[1]["curve"][-1][1])
            changes.append([self.bench.accuracies(run["hits"], speeds, seed) for run in runs])
        accuracies = [
            spread([pair[method][who] for pair in changes], scale=100)
            for who in (0, 1)
            for method in (0, 1)
        ]
        return [speeds, spread(gains), spread(whole), *accuracies]

    def tuned_row(self):
        """Return the seconds to the same target with policy auto, on the first seed."""
        target = 0.95 * self.sync("unrelated", 1)["val_acc"]
        runs = (
            self.run(method, "unrelated", 1, (target,), policy="auto")
            for method in ("sync", "groups")
        )
        slow, fast = (time_to(run["curve"], target) for run in runs)
        return [f"{slow:,.0f}", f"{fast:,.0f}", f"{slow / fast:.2f}"]

    def rival_row(self, method):
        knobs = max(
            RIVALS[self.data][method], key=lambda k: self.speed_up(method, "unrelated", 1, **k)
        )
        gains = [
            [self.speed_up(method, s, seed, **knobs) for seed in SEEDS[self.data]] for s in SPEEDS
        ]
        return [method, knobs, *map(spread, gains)]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("data", choices=ROUNDS)
    arguments = arguments.parse_args()
    comparison = Comparison(
        arguments.data_root, Results(arguments.results, "stragglers"), arguments.data
    )
    print(f"Learning rate {comparison.lr}\n")
    print_table(
        [
            "Speeds",
            "To target",
            "Whole run",
            "Sync, %",
            "Groups, %",
            "Slowest fifth: sync, %",
            "Groups, %",
        ],
        [comparison.groups_row(speeds) for speeds in SPEEDS],
    )
    print_table(
        ["Rival", "Settings", *SPEEDS], [comparison.rival_row(m) for m in RIVALS[arguments.data]]
    )
    if arguments.data == "femnist":
        print_table(["Tuning on: sync, s", "Groups, s", "Ratio"], [comparison.tuned_row()])


if __name__ == "__main__":
    main()
