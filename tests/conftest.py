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
