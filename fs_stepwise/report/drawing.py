"""The look that all figures share."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.figure import Figure

KEPT, TRIED, PROBED, TROUBLE = "#1f6feb", "#e08a00", "#b6bcc4", "#cf222e"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fs_stepwise",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def as_svg(draw: Callable[..., Figure | None]) -> Callable[..., str]:
    """Have a function that draws a figure, or none, return its SVG."""

    @functools.wraps(draw)
    def drawn(*arguments: Any) -> str:
        with matplotlib.rc_context(_STYLE):
            figure, text = draw(*arguments), io.StringIO()
            if figure is None:
                return ""
            nothing = dict.fromkeys(("Date", "Creator", "Format", "Type"))
            figure.savefig(text, format="svg", dpi=150, metadata=nothing)
        return text.getvalue()[text.getvalue().index("<svg") :]

    return drawn


def grid(rows: int, columns: int, height: float) -> tuple[Figure, Any]:
    figure = Figure(figsize=(9, rows * height + 0.5))
    margin = 0.5 / (rows * height + 0.5)
    figure.subplots_adjust(0.09, margin, 0.98, 1 - margin / 2, wspace=0.3, hspace=0.25)
    return figure, figure.subplots(rows, columns, squeeze=False)


def literal(name: str) -> str:
    """Keep matplotlib from reading a user's name as mathematics, or as one to hide."""
    return f"\u200b{name}".replace("$", r"\$") if name.startswith("_") else name.replace("$", r"\$")
