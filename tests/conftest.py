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
