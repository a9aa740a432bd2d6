"""What `test_on_a_two_node_ray_cluster` runs, inside its loopback-only network namespace."""

import os
import socket
import sys
import time
from pathlib import Path

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through the test"

import pandas as pd  # noqa: E402
import ray  # noqa: E402
from ray import tune  # noqa: E402
from ray.cluster_utils import Cluster  # noqa: E402
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining  # noqa: E402

from fs_stepwise import Trials, load_config, sweep  # noqa: E402
from fs_stepwise.cli import main  # noqa: E402
from fs_stepwise.trials.adapters import ray_trainable  # noqa: E402
from fs_stepwise.trials.parallel import parallel_map  # noqa: E402

LR = "train.optimizer.lr"
FOLDER = Path(sys.argv[1])
CONFIG = load_config("digits", {"federate.total_round_num": 4, "model.type": "lr"})


def dies_once(number):
    if number == 2 and not (FOLDER / "died").exists():
        (FOLDER / "died").touch()
        os._exit(1)
    node, deadline = ray.get_runtime_context().get_node_id(), time.monotonic() + 120
    (FOLDER / f"{node}.node").touch()
    while len(list(FOLDER.glob("*.node"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.1)  # or a quick node might do all the work before the other has started
    return number, node


def check_sweeps(address):
    numbers, nodes = zip(*parallel_map(dies_once, range(6), ray_address=address))
    assert numbers == tuple(range(6))
    assert (FOLDER / "died").exists()
    assert len(set(nodes)) == 2
    settings = [{LR: 0.001 * n} for n in range(1, 70)]
    local, remote = sweep(CONFIG, settings, workers=1), sweep(CONFIG, settings, ray_address=address)
    pd.testing.assert_frame_equal(local, remote, check_exact=True)
    boards = {"local": ["--workers", "1"], "remote": ["--ray", address]}
    for name, where in boards.items():
        chosen = ["--tasks", "gcn/cora", "--optimizers", "rs,halving", "--out", str(FOLDER / name)]
        assert main(["leaderboard", *chosen, *where]) == 0
    assert len({(FOLDER / name / "runs.csv").read_text() for name in boards}) == 1


def fit(scheduler, rates):
    settings = tune.TuneConfig(
        metric="val_loss", mode="min", scheduler=scheduler, reuse_actors=True
    )
    where = tune.RunConfig(storage_path=str(FOLDER), verbose=0)
    space = {LR: tune.grid_search(rates)}
    results = tune.Tuner(
        ray_trainable(CONFIG), param_space=space, tune_config=settings, run_config=where
    ).fit()
    assert not results.errors
    return sorted(results, key=lambda result: result.metrics["trial_id"])


def check_schedulers():
    results = fit(ASHAScheduler(max_t=4, reduction_factor=2), [0.1, 0.05, 1e-4, 1e-5])
    assert [result.metrics["training_iteration"] for result in results][::3] == [4, 1]
    alone = Trials(CONFIG, [{LR: 0.1}])
    for _ in range(4):
        alone.step()
    assert abs(results[0].metrics["val_loss"] - alone.evaluate()["val_loss"][0]) < 1e-5

    mutations = {LR: tune.loguniform(0.01, 0.2)}
    exploit = PopulationBasedTraining(
        "training_iteration", perturbation_interval=2, hyperparam_mutations=mutations, synch=True
    )
    _, hopeless = fit(exploit, [0.1, 1e-6])
    assert hopeless.metrics["val_loss"] < 1.5
    assert hopeless.metrics["done"]
    # It gets the other's checkpoint from round 2, or from round 4 if the other has ended by then.
    assert hopeless.metrics["training_iteration"] in (3, 4)


def check_a_trial_stops_at_its_budget():
    trial = ray_trainable(CONFIG)({LR: 0.1})
    results = [trial.train() for _ in range(5)]
    assert [result["done"] for result in results] == [False, False, False, True, True]
    assert results[2]["val_loss"] > results[3]["val_loss"] == results[4]["val_loss"]


if __name__ == "__main__":
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    try:
        cluster.add_node(**node)
        check_sweeps(cluster.address)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
        check_schedulers()
        check_a_trial_stops_at_its_budget()
    finally:
        ray.shutdown()
        cluster.shutdown()
