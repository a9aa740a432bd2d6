"""The figures of a leaderboard. Each table has a row for each optimiser."""

from __future__ import annotations

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fs_stepwise.report.drawing import KEPT, PROBED, as_svg, grid, literal


@as_svg
def over_budget(by_budget: pd.DataFrame, anytime: pd.DataFrame) -> Figure:
    figure, ((whole, during),) = grid(1, 2, max(3.0, 0.2 * len(by_budget)))
    figure.subplots_adjust(right=0.8, wspace=0.15)
    shares = np.arange(1, anytime.shape[1] + 1) / anytime.shape[1]
    for place, name in enumerate(by_budget.mean(axis=1).sort_values().index):
        style = {
            "color": matplotlib.colormaps["tab10"](place % 10),
            "linestyle": ("-", "--", ":")[place // 10 % 3],
            "linewidth": 2.5 if place == 0 else 1.2,
        }
        whole.plot(by_budget.columns, by_budget.loc[name], marker=".", **style)
        during.plot(shares, anytime.loc[name], label=literal(name), **style)
    whole.set(xlabel="budget", ylabel="mean rank", ylim=(len(by_budget) + 0.2, 0.8))
    during.set(xlabel=f"share spent of {by_budget.columns[-1]}", ylim=whole.get_ylim())
    during.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


@as_svg
def critical_differences(by_budget: pd.DataFrame, difference: float) -> Figure:
    """A bar joins optimisers whose mean ranks differ by less than `difference`."""
    count = len(by_budget)
    figure, (axes,) = grid(1, by_budget.shape[1], 0.6 + 0.2 * count)
    figure.subplots_adjust(left=0.13, top=0.88, wspace=0.75)
    for plot, budget in zip(axes, by_budget):
        ranks = by_budget[budget].sort_values()
        plot.hlines(range(count), 1, ranks, PROBED, linewidth=0.6)
        plot.plot(ranks, range(count), "o", color=KEPT, markersize=4)
        lasts = np.searchsorted(ranks, ranks + difference, "right") - 1
        cliques = [(n, last) for n, last in enumerate(lasts) if last > max(n, *lasts[:n], -1)]
        for place, (first, last) in enumerate(cliques):
            plot.vlines(count * (1.03 + 0.035 * place), first - 0.2, last + 0.2, "black")
        plot.set_yticks(range(count), list(map(literal, ranks.index)))
        plot.set(xlabel="mean rank", ylim=(count - 0.5, -0.5), xlim=(0.8, None))
        plot.set_title(f"{budget}: CD {difference:.2f}", fontsize=9)
    return figure
