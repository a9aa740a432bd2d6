"""Users' own models, data, loops and files."""

import importlib.util
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT, run_digits
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Subset, TensorDataset

from fs_stepwise import StepwiseError, Tuner, load_config, predict, run, tune, work
from fs_stepwise.cli import main
from fs_stepwise.setting import LR

X = np.random.default_rng(0).normal(size=(400, 5))
TARGETS = X @ np.arange(5.0) + 1
CLASSES = (X[:, 0] > X[:, 1]).astype(int)
PARTS = [np.arange(first, first + 100) for first in range(0, 400, 100)]
RATES = {LR: {"type": "float", "lower": 1e-4, "upper": 10.0, "log": True}}
predicts = pytest.mark.skipif(torch.__version__ < "1.13", reason="predicting needs torch 1.13")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def linear(outputs):
    torch.manual_seed(0)
    return nn.Linear(5, outputs)


def test_every_way_to_give_the_same_clients_gives_the_same_run():
    model, whole = linear(2), TensorDataset(torch.tensor(X), torch.tensor(CLASSES))
    before = model.weight.clone()
    results = [
        tune(model, data, partition=partition, rounds=15)
        for data, partition in (
            ([(X[rows], CLASSES[rows]) for rows in PARTS], None),
            ({f"site {n}": Subset(whole, rows) for n, rows in enumerate(PARTS)}, None),
            (whole, PARTS),
            ((pd.DataFrame(X), pd.Series(CLASSES)), np.repeat(list("abcd"), 100)),
        )
    ]
    result = results[0]
    assert len({other.val_loss for other in results}) == 1
    assert torch.equal(model.weight, before)
    assert (result.model(torch.tensor(X).float()).argmax(1).numpy() == CLASSES).mean() > 0.95
    assert result.history.val_loss.min() == result.val_loss
    assert {"rounds", "val_metric", "test_loss", LR} <= set(result.history)
    assert result.schedule.recommended.lr == result.setting[LR]
    assert tune(lambda: nn.Linear(5, 2), whole, partition="LDA", rounds=15).test_metric > 0.8


def test_a_users_loss_and_metric_are_the_ones_reported():
    clients = [
        {"train": (X[r[:70]], TARGETS[r[:70]]), "val": (X[r[70:]], TARGETS[r[70:]])} for r in PARTS
    ]
    result = tune(
        linear(1),
        clients,
        rounds=25,
        loss=nn.L1Loss(),
        metric=lambda outputs, targets: (outputs - targets).abs().max().item(),
        space=RATES,
    )
    errors = np.abs(result.model(torch.tensor(X).float()).detach().numpy()[:, 0] - TARGETS)
    errors = errors.reshape(4, 100)[:, 70:]
    assert result.val_loss == pytest.approx(errors.mean(), rel=1e-3)
    assert result.val_loss < 0.2
    best = result.history.loc[result.history.val_loss.idxmin()]
    assert best.val_metric == pytest.approx(errors.max(1).mean(), rel=1e-3)
    assert result.test_loss is None


@pytest.mark.parametrize("second", [0.5, 0.2])
def test_a_model_keeps_its_dropout_unless_that_is_tuned(second):
    def loss(rates, **more):
        layers = [nn.Dropout(rates[0]), nn.Linear(2, 2), nn.Dropout(rates[1])]
        model = nn.Sequential(linear(2), *layers)
        nn.init.eye_(layers[1].weight), nn.init.zeros_(layers[1].bias)
        return tune(model, (X, CLASSES), partition="iid", rounds=5, **more).val_loss

    none = {"model.dropout": {"type": "cate", "choices": [0.0]}}
    assert loss((0.5, second), space=none) == pytest.approx(loss((0, 0), space=none), rel=1e-4)
    assert loss((0.5, second), space=RATES) != pytest.approx(loss((0, 0), space=RATES), rel=1e-2)


def test_several_targets_and_tokens():
    both = np.stack([TARGETS, -TARGETS], 1)
    assert tune(linear(2), (X, both), partition="iid", rounds=20).val_loss < 0.01
    tokens = np.random.default_rng(0).integers(9, size=(400, 1))
    model = nn.Sequential(nn.Embedding(9, 2), nn.Flatten())
    assert tune(model, (tokens, tokens[:, 0] % 2), partition="iid", rounds=20).test_metric == 1


@pytest.mark.parametrize(
    ("model", "data", "partition", "cause"),
    [
        (nn.Linear(4, 2), [(X, CLASSES)], None, "fails on samples of"),
        (nn.Linear(5, 2), [(X, CLASSES + 3)], None, "fails on samples of"),
        (nn.ReLU(), [(X, CLASSES)], None, "with parameters"),
        (nn.Linear(5, 2), (X, CLASSES), None, "and a partition"),
        (nn.Linear(5, 2), [(X, CLASSES[:9])], None, "400 samples and 9 targets"),
        (nn.Linear(5, 2), [(X * np.nan, CLASSES)], None, "not finite"),
        (nn.Linear(5, 2), [(X, CLASSES), (X[:, :3], CLASSES)], None, "one shape"),
        (nn.Linear(5, 2), (X, CLASSES), [[0, 1], [1, 2]], "distinct rows"),
        (nn.Linear(5, 2), (X, CLASSES), [0, 1], "for 400 samples"),
    ],
)
def test_bad_arguments_are_named_before_a_folder_is_made(model, data, partition, cause, tmp_path):
    with pytest.raises(StepwiseError, match=cause):
        tune(model, data, partition=partition)
    assert not list(tmp_path.iterdir())


def client_of(rows):
    def train(weights, setting):
        (w,), x, y = weights, X[rows[:70]], TARGETS[rows[:70]] - 1
        for _ in range(setting.steps):
            w -= setting.lr * 2 * x.T @ (x @ w - y) / len(y)
        return [w]

    return train, lambda weights: np.mean((X[rows[70:]] @ weights[0] + 1 - TARGETS[rows[70:]]) ** 2)


@pytest.mark.parametrize("policy", ["auto", "paper", "hypergradient", "fedex"])
def test_another_loop_drives_the_tuner_and_loses_a_client(policy):
    tuner = Tuner([np.zeros(5)], [(70, 30)] * 4, 60, RATES, {"stepwise.policy": policy})
    while order := tuner.ask():
        assert tuner.ask().plan == order.plan
        present = [client for client in order.clients if client or tuner.rounds < 5]
        tuner.tell({c: work(order.plan, order.weights, *client_of(PARTS[c])) for c in present})
    assert 45 < tuner.rounds <= 60
    assert tuner.val_loss < (1e-3 if policy == "auto" else 25)
    assert policy != "auto" or tuner.weights[0] == pytest.approx(np.arange(5), abs=0.02)


@pytest.mark.skipif(not importlib.util.find_spec("flwr"), reason="Flower is not installed")
def test_the_flower_strategy_tunes_in_flowers_own_server(monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    monkeypatch.syspath_prepend(ROOT / "examples")
    from flower_strategy import StepwiseClient, StepwiseStrategy
    from flwr.server import Server, SimpleClientManager
    from flwr.server.client_proxy import ClientProxy

    class InProcess(ClientProxy):
        get_parameters = evaluate = reconnect = None

        def get_properties(self, ins, timeout, group_id):
            return self.client.get_properties(ins)

        def fit(self, ins, timeout, group_id):
            return self.client.fit(ins)

    manager = SimpleClientManager()
    for number, rows in enumerate(PARTS):
        proxy = InProcess(str(number))
        proxy.client = StepwiseClient(*client_of(rows), 70, 30).to_client()
        manager.register(proxy)
    strategy = StepwiseStrategy([np.zeros(5)], 4, rounds=30, space=RATES)
    Server(client_manager=manager, strategy=strategy).fit(num_rounds=90, timeout=None)
    assert strategy.tuner.ask() is None
    assert strategy.tuner.weights[0] == pytest.approx(np.arange(5), abs=0.05)
    del sys.modules["flower_strategy"]


@predicts
def test_new_rows_are_prepared_as_the_training_rows_were(tmp_path, capsys):
    table = pd.DataFrame({"Größe": 1e4 + 900 * X[:, 0], "kind": np.where(X[:, 1] > 0, "A", "b")})
    labels = np.where((X[:, 0] > 0) & (X[:, 1] > 0), "Yes", "=no")
    table.assign(label=labels).to_csv("rows.csv", index=False)
    folder = run(
        load_config("tabular", {"data.file_path": "rows.csv", "federate.total_round_num": 25})
    )["folder"]
    expected = predict(folder, table)
    assert (expected.prediction == labels).mean() > 0.93
    other = pd.DataFrame({"extra": 1, "KIND": table.kind.str.swapcase(), "größe": table["Größe"]})
    other.to_csv("new.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    assert main(["predict", folder, "new.csv"]) == 0
    written = pd.read_csv("predictions.csv")
    assert written.prediction.tolist() == expected.prediction.replace("=no", "'=no").tolist()
    assert written.probability.tolist() == pytest.approx(expected.probability.tolist(), rel=1e-5)
    assert main(["predict", folder, "new.csv"]) == 1
    assert len(predict(folder, [{"Größe": None, "kind": "unseen"}])) == 1
    with pytest.raises(StepwiseError, match="lack the columns 'kind'"):
        predict(folder, table[["Größe"]])
    with pytest.raises(StepwiseError, match="'Größe' must hold numbers"):
        predict(folder, [{"Größe": "tall", "kind": "a"}])


@predicts
def test_a_run_on_arrays_predicts_arrays(tmp_path):
    folder, _ = run_digits(tmp_path)
    digits = load_digits()
    assert (predict(folder, digits.images).prediction == digits.target).mean() > 0.8
    with pytest.raises(StepwiseError, match=r"shape \[1, 8, 8\]"):
        predict(folder, X)


@predicts
def test_a_folder_of_images_by_client_and_class(tmp_path):
    generator = np.random.default_rng(0)
    for number in range(120):
        name = ("Nuit noire", "Été")[number % 2]
        folder = tmp_path / "photos" / f"site {number % 3}" / (name if number % 3 else name.upper())
        folder.mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(100, size=(12 + (number == 7), 16, 3)) + 120 * (number % 2)
        image = Image.fromarray(pixels.astype(np.uint8)).convert("L" if number == 5 else "RGB")
        image.save(folder / f"{number}.{('png', 'JPG')[number % 5 == 0]}")
    (folder / "._0.png").write_text("not an image")
    values = {"data.type": "images", "data.file_path": "photos", "federate.total_round_num": 10}
    config = load_config("tabular", {**values, "model.type": "convnet2", "model.hidden": 8})
    result = run(config)
    assert result["test_acc"] == 1
    found = predict(result["folder"], tmp_path / "photos" / "site 1")
    assert found.prediction.str.lower().tolist() == [f.split("/")[-2].lower() for f in found.index]
    (folder / "cut.png").write_bytes(next(folder.glob("1*.png")).read_bytes()[:60])
    with pytest.raises(StepwiseError, match=r"cut\.png is damaged"):
        run(config)
