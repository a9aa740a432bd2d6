"""Many runs at once, on several processes, and under Optuna and Ray Tune."""

import shutil
import subprocess
import sys
from pathlib import Path

import optuna
import pandas as pd
import pytest
import torch
from conftest import run_digits

from fs_stepwise import StepwiseError, Trials, load_config, sweep
from fs_stepwise.cli import main
from fs_stepwise.trials.adapters import optuna_objective

LR = "train.optimizer.lr"
SETTINGS = [{LR: 0.002 * n, "dataloader.batch_size": 64 + n} for n in range(1, 36)]


def config(**overrides):
    return load_config(
        "digits", {"federate.total_round_num": 4, "federate.sample_client_num": 4, **overrides}
    )


def test_a_trial_is_the_run_that_policy_fixed_makes(tmp_path):
    trials = Trials(config(), [{LR: 0.01}, {LR: 0.05}], seeds=[1, 3])
    for _ in range(4):
        trials.step()
    sizes = {"federate__total_round_num": 4, "federate__sample_client_num": 4, "eval__freq": 4}
    folder, result = run_digits(tmp_path, seed=3, stepwise__policy="fixed", **sizes)
    torch.testing.assert_close(trials.state_dict(1), torch.load(folder / "model.pt"))
    assert trials.evaluate()["test_loss"][1] == pytest.approx(result["test_loss"])


def test_trials_continue_from_a_checkpoint(tmp_path):
    fedopt = {"fedopt.use": True, "fedopt.optimizer.type": "Adam"}
    first, second = (Trials(config(**fedopt), SETTINGS[:2]) for _ in range(2))
    for _ in range(2):
        first.step()
        first.save(tmp_path)
    second.load(tmp_path)
    for trials in (first, second):
        trials.step()
    torch.testing.assert_close(first.state_dict(1), second.state_dict(1), rtol=0, atol=0)


def test_settings_that_would_do_nothing_are_refused():
    for values in ({"model.hidden": 5}, {"fedprox.mu": 0.1}, {"train.local_update_steps": 2.5}):
        with pytest.raises(StepwiseError, match=next(iter(values))):
            sweep(config(), [SETTINGS[0], values])


def test_the_number_of_processes_changes_nothing():
    one, two = (sweep(config(), SETTINGS, [1, 2], workers) for workers in (1, 2))
    assert len(one) == 35 * 2 * 4
    pd.testing.assert_frame_equal(one, two, check_exact=True)


def test_the_sweep_command_never_overwrites(tmp_path, capsys):
    words = [
        "sweep",
        "--cfg",
        "digits",
        "--trials",
        "3",
        "--out",
        str(tmp_path / "c.csv"),
        "federate.total_round_num",
        "2",
    ]
    assert main(words) == 0
    assert len(pd.read_csv(tmp_path / "c.csv")) == 6
    assert main(words) == 1
    assert "exists" in capsys.readouterr().err


def test_optuna_prunes_federated_runs():
    study = optuna.create_study(
        sampler=optuna.samplers.RandomSampler(0), pruner=optuna.pruners.MedianPruner(2)
    )
    study.optimize(optuna_objective(config()), n_trials=10)
    lengths = {trial.state.name: len(trial.intermediate_values) for trial in study.trials}
    assert lengths["PRUNED"] < lengths["COMPLETE"] == 4
    assert study.best_value == min(study.best_trial.intermediate_values.values())


def test_on_a_two_node_ray_cluster(tmp_path):
    """Ray looks up outside addresses, so it gets a network namespace that has only loopback."""
    isolated = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*isolated, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs `unshare -n` and `ip`, which take root")
    script = Path(__file__).with_name("on_ray.py")
    done = subprocess.run(
        [*isolated, sys.executable, script, tmp_path], capture_output=True, text=True, timeout=1800
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
