"""One page for several runs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from fs_stepwise.report import markup
from fs_stepwise.report.drawing import as_svg, grid, literal
from fs_stepwise.report.history import History
from fs_stepwise.report.page import FIGURES

_CURVES = {"val_loss": "validation loss", "val_acc": "validation accuracy"}


def comparison(runs: Sequence[tuple[Path, History, dict[str, Any]]]) -> str:
    """Each run comes as its folder, its history and its result, which is empty if unfinished."""
    folders = [folder.resolve() for folder, _, _ in runs]
    common = os.path.commonpath([folder.parent for folder in folders])
    names = [str(folder.relative_to(common)) for folder in folders]
    results = pd.DataFrame([result for _, _, result in runs], columns=list(FIGURES), dtype=float)
    settings = pd.DataFrame([result.get("recommended", {}) for _, _, result in runs])
    keys = pd.DataFrame([history.header["identity"] for _, history, _ in runs]).astype(str)

    def table(columns: pd.DataFrame) -> str:
        named = pd.concat([pd.Series(names, name="Run"), columns.dropna(axis=1, how="all")], axis=1)
        return markup.sortable(named.astype(object).fillna("")) if named.shape[1] > 1 else ""

    sections = {
        "Results": table(results.rename(columns=FIGURES)),
        "Loss and accuracy": _curves(names, [history for _, history, _ in runs]),
        "Recommended constant settings": table(settings),
        "What differs": table(keys.loc[:, keys.nunique() > 1]),
    }
    return markup.page(f"{len(runs)} runs", sections)


@as_svg
def _curves(names: Sequence[str], histories: Sequence[History]) -> Figure:
    figure, axes = grid(len(_CURVES), 2, 2.2)
    for row, (measure, label) in zip(axes, _CURVES.items()):
        for plot, key in zip(row, ("rounds", "seconds")):
            for name, history in zip(names, histories):
                points = pd.DataFrame(history.evaluations, columns=[key, measure], dtype=float)
                plot.plot(points[key], points[measure], label=literal(name))
            plot.set(ylabel=label, xlabel=key if measure == "val_acc" else "")
    axes[0, 0].legend()
    return figure
