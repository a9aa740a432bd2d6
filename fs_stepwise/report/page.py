"""`report.html`: one page that needs no network and runs no script."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path
from typing import Any

from fs_stepwise.files import write_text
from fs_stepwise.report.history import History

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
td, th { padding: .1rem 1.5rem .1rem 0; text-align: left; overflow-wrap: anywhere }
th { font-weight: normal; color: #57606a }
svg { width: 100%; height: auto }
"""
_FIGURES = {
    "val_loss": "Validation loss",
    "test_loss": "Test loss",
    "test_acc": "Test accuracy",
    "rounds": "Rounds charged",
    "local_samples": "Local samples processed",
    "bytes_sent": "Bytes sent",
    "virtual_seconds": "Simulated seconds",
    "real_seconds": "Seconds",
}


def write_report(
    folder: Path, events: Iterable[Mapping[str, Any]], result: Mapping[str, Any]
) -> Path:
    """Draw the page from the journal's events. `result` is empty for an unfinished run."""
    from fs_stepwise.report.plots import figures  # matplotlib is slow to import

    history = History(events, result.get("best_round"))
    total = result.get("rounds") or max((entry.rounds for entry in history.rounds), default=0)
    trouble = {**history.faults, **({"round undone": history.undone} if history.undone else {})}
    keys = _table(history.header["identity"])
    sections = {
        "Result": _table({label: result.get(key) for key, label in _FIGURES.items()})
        or "<p>Not finished.</p>",
        "Recommended constant setting": _table(result.get("recommended", {})),
        **figures(history, total),
        "Faults": _table(trouble),
        "Configuration": f"<details><summary>Every key</summary>{keys}</details>",
    }
    title = escape(folder.resolve().name)
    body = "".join(
        f"<h2>{heading}</h2>{content}" for heading, content in sections.items() if content
    )
    path = folder / "report.html"
    write_text(
        path,
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>{body}</html>\n",
    )
    return path


def _table(values: Mapping[str, Any]) -> str:
    rows = [
        f"<tr><th>{escape(str(name))}<td>{escape(_shown(value))}"
        for name, value in values.items()
        if value is not None
    ]
    return f"<table>{''.join(rows)}</table>" if rows else ""


def _shown(value: Any) -> str:
    if type(value) is float:
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:,.0f}"
    return f"{value:,}" if type(value) is int else str(value)
