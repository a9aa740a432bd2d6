"""The figures of a run's page, as SVG."""

from __future__ import annotations

from matplotlib.figure import Figure

from fs_stepwise.report.drawing import KEPT, PROBED, TRIED, TROUBLE, as_svg, grid
from fs_stepwise.report.history import History
from fs_stepwise.setting import FIELDS


def figures(history: History, total: float) -> dict[str, str]:
    """Return the figures by title."""
    return {
        "Loss and accuracy": _curves(history),
        "Hyperparameters": _settings(history),
        "Groups over time": _timeline(history),
        "Clients and budget": _totals(history, total),
    }


def _time_label(history: History) -> str:
    return "simulated seconds" if history.header["simulated"] else "seconds"


@as_svg
def _curves(history: History) -> Figure:
    entries = history.evaluations
    measures = {"loss": "loss"}
    if any(entry.get("val_acc") is not None for entry in entries):
        measures["acc"] = "accuracy"
    figure, axes = grid(len(measures), 2, 2.2)
    for row, (measure, label) in zip(axes, measures.items()):
        for plot, key in zip(row, ("rounds", "seconds")):
            for split, colour in (("val", KEPT), ("test", TRIED), ("train", PROBED)):
                points = [
                    (e[key], e[f"{split}_{measure}"])
                    for e in entries
                    if e.get(f"{split}_{measure}") is not None
                ]
                if points:
                    plot.plot(
                        *zip(*points),
                        color=colour,
                        label=split,
                        marker="." if len(points) < 30 else "",
                    )
            plot.set_ylabel(label)
    for plot, label in zip(axes[-1], ("rounds charged", _time_label(history))):
        plot.set_xlabel(label)
    if axes[0, 0].lines:
        axes[0, 0].legend()
    return figure


@as_svg
def _settings(history: History) -> Figure | None:
    space = history.space
    if not space or not history.rounds:
        return None
    figure, axes = grid(len(space), 1, 1.3)
    layers = (
        ("probed", PROBED, [(r.rounds, probe) for r in history.rounds for probe in r.probes]),
        ("trained, not kept", TRIED, [(r.rounds, r.setting) for r in history.rounds if not r.kept]),
        ("in the final model", KEPT, [(r.rounds, r.setting) for r in history.rounds if r.kept]),
    )
    for plot, (key, dimension) in zip(axes[:, 0], space.items()):
        for label, colour, entries in layers:
            points = {(round(rounds, 1), setting[FIELDS[key]]) for rounds, setting in entries}
            if points:
                plot.plot(
                    *zip(*sorted(points)),
                    ".",
                    color=colour,
                    label=label,
                    rasterized=len(points) > 1000,
                )
        values = dimension.get("values") or [dimension["lower"], dimension["upper"]]
        if values[0] > 0 and values[-1] > 20 * values[0]:
            plot.set_yscale("log")
            plot.minorticks_off()
            plot.yaxis.set_major_formatter("{x:g}")
        plot.set_ylabel(FIELDS[key])
    axes[0, 0].legend(ncol=3, loc="lower right", bbox_to_anchor=(1, 0.93))
    axes[-1, 0].set_xlabel("rounds charged")
    return figure


@as_svg
def _timeline(history: History) -> Figure | None:
    """A line for each job, at the height of its size, from when it was sent to its last answer."""
    if not history.rounds:
        return None
    figure, ((plot,),) = grid(1, 1, 2.2)
    for label, colour, late in (
        ("complete", KEPT, False),
        ("with a client missing", TROUBLE, True),
    ):
        jobs = [(n, r) for n, r in enumerate(history.rounds) if bool(r.missing) == late]
        heights = [r.clients + 0.6 * (n * 0.618 % 1 - 0.5) for n, r in jobs]
        spans = [r.sent for _, r in jobs], [r.seconds for _, r in jobs]
        if jobs:
            plot.hlines(
                heights, *spans, colour, label=label, linewidth=1, rasterized=len(jobs) > 1000
            )
    plot.set(xlabel=_time_label(history), ylabel="clients in the group", ylim=(0, None))
    plot.legend(ncol=2, loc="lower right", bbox_to_anchor=(1, 0.97))
    return figure


@as_svg
def _totals(history: History, total: float) -> Figure:
    figure, ((clients, budget),) = grid(1, 2, 1.8)
    figure.subplots_adjust(wspace=0.6)
    clients.hist(history.client_losses, bins=20, color=KEPT)
    clients.set(xlabel="final model's validation loss", ylabel="clients")
    spent = history.budget(total)
    budget.barh(list(spent), list(spent.values()), color=(KEPT, TRIED, PROBED))
    budget.set_xlabel("rounds")
    budget.invert_yaxis()
    return figure
