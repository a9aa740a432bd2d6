"""Finding promising settings by local probes from the initial weights, which move no model."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fs_stepwise.searchers import Searcher
from fs_stepwise.setting import FIELDS, LR
from fs_stepwise.space import Space, Values

# Waves of the searcher's proposals, and how many are in each.
WAVES = 2
WAVE_SIZE = 8
# Steps of the climb that follows.
CLIMBS = 3
# The learning rate's neighbours are this many low-fidelity steps away: x2.5.
LR_STEP = 0.4
# Raising these makes training gentler; raising any other makes it bolder.
_GENTLE = ("weight_decay", "batch_size", "dropout", "mu")


def moves(space: Space, values: Values, direction: int) -> dict[str, Values]:
    """Return `values` with one hyperparameter at a time made bolder (+1) or gentler (-1)."""
    found = {}
    for key in space.varying:
        sign = -direction if FIELDS[key] in _GENTLE else direction
        value = space[key].step(values[key], sign, LR_STEP if key == LR else 1)
        if value != values[key]:
            found[key] = {**values, key: value}
    return found


def combined(values: Values, probes: dict[str, Values], losses: Sequence[float]) -> Values:
    """Make every move whose probe beat `values`, whose own loss comes first in `losses`."""
    helped = [key for key, loss in zip(probes, losses[1:]) if loss < losses[0]]
    return {**values, **{key: probes[key][key] for key in helped}}


def distinct(candidates: Sequence[Values]) -> list[Values]:
    return list({tuple(values.values()): values for values in candidates}.values())


class Screen:
    """Probes waves of the searcher's proposals, and then climbs from the best with the paper's
    one probe for each hyperparameter."""

    def __init__(self, searcher: Searcher) -> None:
        self._searcher = searcher
        self._proposed: list[tuple[float, Values]] = []
        self._path: list[tuple[float, Values]] = []
        self._moves: dict[str, Values] = {}
        self._waves = 0
        self.wave = self._proposals()
        """The settings to probe next; empty when the screening is over."""

    def record(self, losses: Sequence[float]) -> None:
        """Take the local validation loss of each setting in `wave`, and prepare the next."""
        losses = [math.inf if math.isnan(loss) else loss for loss in losses]
        for values, loss in zip(self.wave, losses):
            self._searcher.tell(values, loss)
        self._waves += 1
        if self._moves:
            self._path.append((losses[0], self.wave[0]))
            here = combined(self.wave[0], self._moves, losses)
            if here == self.wave[0] or self._waves == WAVES + CLIMBS:
                self._path.append((min(losses), here))
                self.wave = []
                return
        else:
            self._proposed = sorted([*self._proposed, *zip(losses, self.wave)], key=_loss)
            here = self._proposed[0][1]
            self.wave = self._proposals() if self._waves < WAVES else []
            if self.wave:
                return
        self._moves = moves(self._searcher.space, here, +1)
        self.wave = [here, *self._moves.values()] if self._moves else []

    def finalists(self, count: int) -> list[Values]:
        """Return the boldest setting that helped locally, and gentler ones, since what is best
        for each client alone is often too much for their average."""
        ranked = [values for _, values in sorted(self._path, key=_loss)]
        proposed = [values for _, values in self._proposed]
        best = (ranked or proposed or self.wave)[0]
        slower = moves(self._searcher.space, best, -1).get(LR, best)
        return distinct([best, slower, *proposed])[:count]

    def _proposals(self) -> list[Values]:
        asked = [self._searcher.ask() for _ in range(WAVE_SIZE)]
        return distinct([values for values in asked if values])


def _loss(entry: tuple[float, Values]) -> float:
    return entry[0]
