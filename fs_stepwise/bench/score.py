"""The harness's own record of a run: what it has spent, and the score that it has earned."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple


class Line(NamedTuple):
    """A model's ancestry: its length, its lowest validation loss, and the test loss there."""

    rounds: int = 0
    val_loss: float = math.inf
    test_loss: float = math.inf

    def then(self, val_loss: float, test_loss: float) -> Line:
        if val_loss < self.val_loss:
            return Line(self.rounds + 1, val_loss, test_loss if test_loss >= 0 else math.inf)
        return Line(self.rounds + 1, self.val_loss, self.test_loss)


class Standing(NamedTuple):
    rounds: float = 0.0
    seconds: float = 0.0
    local_epochs: float = 0.0
    """Samples processed, probes included, over the training samples of all clients."""
    val_loss: float = math.inf
    test_loss: float = math.inf
    min_val_loss: float = math.inf


class Record:
    """The score is the lowest loss along the lines that reached the highest rung reached."""

    def __init__(self, rungs: Sequence[int]) -> None:
        self.standings = [Standing()]
        self.planned = False
        """Whether the optimiser looked at its budget."""
        self.error = ""
        self._rungs = rungs
        self._leader = (0, -math.inf, math.inf)
        self._least = math.inf

    def saw(self, line: Line) -> None:
        if line.val_loss < math.inf:
            rung = bisect.bisect(self._rungs, line.rounds)
            if (rung, -line.val_loss) > self._leader[:2]:
                self._leader = rung, -line.val_loss, line.test_loss
            self._least = min(self._least, line.val_loss)

    def spent(self, rounds: float, seconds: float, local_epochs: float) -> None:
        """Note the totals so far, which have paid for the models seen so far."""
        _, negated, test_loss = self._leader
        self.standings.append(
            Standing(rounds, seconds, local_epochs, -negated, test_loss, self._least)
        )

    def within(self, limit: float, unit: str = "rounds") -> Standing:
        spent = [getattr(standing, unit) for standing in self.standings]
        return self.standings[bisect.bisect(spent, limit + 1e-6) - 1]
