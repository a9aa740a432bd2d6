"""Tune federated learning's hyperparameters inside one training run."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from fs_stepwise.config import load_config
    from fs_stepwise.embedded import run
    from fs_stepwise.errors import StepwiseError
    from fs_stepwise.trials.batch import Trials
    from fs_stepwise.trials.sweep import sweep

# Imported at first use, so that importing the package does not import torch.
_HOMES = {
    "load_config": "config",
    "run": "embedded",
    "StepwiseError": "errors",
    "Trials": "trials.batch",
    "sweep": "trials.sweep",
}
__all__ = ["StepwiseError", "Trials", "load_config", "run", "sweep"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
