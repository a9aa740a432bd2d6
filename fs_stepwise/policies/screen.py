"""Finding promising settings by local probes from the initial weights, which move no model."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fs_stepwise.searchers import Searcher
from fs_stepwise.setting import BATCH_SIZE, FIELDS, LR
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
    one probe for each hyperparameter.

    Each wave meets other clients, so each begins with the best setting so far, and the others
    are judged against that.
    """

    def __init__(self, searcher: Searcher) -> None:
        self._searcher = searcher
        self._space = searcher.space
        self._proposed: list[tuple[float, Values]] = []
        self._moves: dict[str, Values] = {}
        self._waves = 0
        self.wave = self._proposals()
        """The settings to probe next; empty when the screening is over."""
        self._best = self.wave[0]

    def record(self, losses: Sequence[float]) -> None:
        """Take the local validation loss of each setting in `wave`, and prepare the next."""
        losses = [math.inf if math.isnan(loss) else loss for loss in losses]
        self._waves += 1
        if self._moves:
            self._best = combined(self._best, self._moves, losses)
            if self._best == self.wave[0] or self._waves == WAVES + CLIMBS:
                self.wave = []
                return
        else:
            self._rank(losses)
            proposals = self._proposals() if self._waves < WAVES else []
            if proposals:
                self.wave = distinct([self._best, *proposals])
                return
        self._moves = moves(self._space, self._best, +1)
        self.wave = [self._best, *self._moves.values()] if self._moves else []

    def finalists(self, count: int) -> list[Values]:
        """Return the best setting for a client alone, and others that may suit their average.

        One round of local loss shows neither the harm of a high rate nor the gain from many
        small steps.
        """
        slower = moves(self._space, self._best, -1).get(LR, self._best)
        busier = (
            {**slower, BATCH_SIZE: self._space[BATCH_SIZE].lower}
            if BATCH_SIZE in slower
            else slower
        )
        return distinct([self._best, busier, slower, *(values for _, values in self._proposed)])[
            :count
        ]

    def _rank(self, losses: Sequence[float]) -> None:
        scored = list(zip(losses, self.wave))
        if self._proposed:
            shift = self._proposed[0][0] - losses[0]
            scored = [(loss + (shift if math.isfinite(shift) else 0), v) for loss, v in scored[1:]]
        for loss, values in scored:
            self._searcher.tell(values, loss)
        self._proposed = sorted([*self._proposed, *scored], key=lambda entry: entry[0])
        self._best = self._proposed[0][1]

    def _proposals(self) -> list[Values]:
        asked = [self._searcher.ask() for _ in range(WAVE_SIZE)]
        return distinct([values for values in asked if values])
