import functools
import http.server
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from fs_stepwise.data.dataset import FederatedData

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared" / "data"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real data sets are not in ../shared/data")
    return SHARED


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The address at which a loopback server offers `tmp_path`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=str(tmp_path))
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="session")
def made_up_root(tmp_path_factory):
    """A data root with a small stand-in for OpenML's task 10101."""
    root, generator = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    x = generator.normal(size=(300, 4))
    rows = [f"{','.join(map(str, row))},{'ab'[int(row[0] > row[1])]}" for row in x]
    head = [f"@attribute v{n} numeric" for n in range(4)]
    (root / "openml").mkdir()
    (root / "openml" / "10101_blood-transfusion-service-center.arff").write_text(
        "\n".join(["@relation r", *head, "@attribute class {a,b}", "@data", *rows])
    )
    return root


def ragged_data(shape=(6,), classes=3, train=(23, 3, 17, 1, 40), val=(5, 0, 4, 2, 9), seed=0):
    """A learnable task on clients of very different sizes; one has no validation data."""
    generator = np.random.default_rng(seed)
    counts = np.array([train, val, val])
    x = generator.normal(size=(counts.sum(), *shape)).astype(np.float32)
    scores = x.reshape(len(x), -1) @ generator.normal(size=(x[0].size, classes or 1))
    y = scores.argmax(1) if classes else scores[:, 0].astype(np.float32)
    return FederatedData(x, y, counts, classes)


def run_digits(folder, **overrides):
    """Run the digits preset briefly. `a__b=1` stands for the key `a.b`."""
    from fs_stepwise import load_config, run

    values = {"outdir": str(folder), "federate.total_round_num": 15, "verbose": 0}
    values |= {key.replace("__", "."): value for key, value in overrides.items()}
    result = run(load_config("digits", values))
    return Path(result.pop("folder")), result


def events_of(folder, kind):
    from fs_stepwise.runs.journal import read_events

    return [event for event in read_events(Path(folder)) if event["event"] == kind]


def same_model(first, second, tolerance=0.0):
    import torch

    ours, theirs = (torch.load(Path(folder) / "model.pt") for folder in (first, second))
    return list(ours) == list(theirs) and all(
        torch.allclose(ours[name], theirs[name], tolerance, tolerance) for name in ours
    )
