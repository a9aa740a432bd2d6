"""Pages that need no network, and tables in which users' text stays text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
td, th { padding: .1rem 1.5rem .1rem 0; text-align: left; overflow-wrap: anywhere }
th { font-weight: normal; color: #57606a }
svg { width: 100%; height: auto }
.sortable { overflow-x: auto }
.sortable td, .sortable th { white-space: nowrap; font-variant-numeric: tabular-nums }
.sortable tbody tr:nth-child(odd) { background: #f6f8fa }
.sortable button { all: unset; cursor: pointer; outline: revert }
[aria-sort=ascending]::after { content: " ▲" }
[aria-sort=descending]::after { content: " ▼" }
"""
_SORTING = """
document.querySelectorAll(".sortable th").forEach(head => head.onclick = () => {
  const body = head.closest("table").tBodies[0], sign = head.ariaSort == "ascending" ? -1 : 1;
  for (const other of head.parentNode.cells) other.ariaSort = null;
  head.ariaSort = sign > 0 ? "ascending" : "descending";
  const text = row => row.cells[head.cellIndex].textContent;
  const finite = n => n == n ? n : Infinity;
  const number = row => finite(parseFloat(text(row).replaceAll(",", "")));
  const order = (a, b) => number(a) - number(b) || text(a).localeCompare(text(b));
  body.append(...[...body.rows].sort((a, b) => sign * order(a, b)));
});
"""


def page(title: str, sections: Mapping[str, str], lead: str = "") -> str:
    """`title` and the headings are text; `lead` and the sections' contents are HTML."""
    body = "".join(f"<h2>{escape(name)}</h2>{part}" for name, part in sections.items() if part)
    script = f"<script>{_SORTING}</script>" if 'class="sortable"' in body else ""
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>"
        f"{lead}{body}{script}</html>\n"
    )


def facts(values: Mapping[str, Any]) -> str:
    rows = [
        f"<tr><th>{escape(str(name))}<td>{escape(shown(value))}"
        for name, value in values.items()
        if value is not None
    ]
    return f"<table>{''.join(rows)}</table>" if rows else ""


def sortable(table: pd.DataFrame) -> str:
    head = "".join(f"<th><button>{escape(str(name))}</button>" for name in table.columns)
    rows = (
        "<tr>" + "".join(f"<td>{escape(shown(value))}" for value in row)
        for row in table.itertuples(index=False)
    )
    return f'<div class="sortable"><table><thead><tr>{head}<tbody>{"".join(rows)}</table></div>'


def markdown(table: pd.DataFrame, number: str) -> str:
    def line(cells: Iterable[Any]) -> str:
        texts = (number.format(cell) if isinstance(cell, float) else shown(cell) for cell in cells)
        plain = (re.sub(r"([\\`*|<>\[\]&]|\b_|_\b)", r"\\\1", " ".join(t.split())) for t in texts)
        return f"| {' | '.join(plain)} |"

    rows = [table.columns, ["---"] * table.shape[1], *table.itertuples(index=False)]
    return "\n".join(map(line, rows))


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)
