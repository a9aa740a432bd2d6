"""Comparing settings on equal terms: from the same weights, on the same clients and batches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from fs_stepwise.federation.feedback import Feedback
from fs_stepwise.federation.turn import Handle
from fs_stepwise.space import Values

# Shares of a cohort are summed in floating point.
SLACK = 1e-6


@dataclass(eq=False)
class Runner:
    """A setting and the line of models that it trains."""

    values: Values
    model: Handle
    undone: int = 0
    """How many of its rounds have been rejected."""


@dataclass
class Tally:
    """Several candidates' losses, summed over the clients that reported on all of them.

    Small groups add their evidence turn by turn, so no group's data counts for or against
    one candidate alone.
    """

    size: int
    share: float = 0.0
    """Cohorts' worth of clients that have been asked."""
    _weight: int = 0
    _sums: list[float] = field(default_factory=list)

    def add(self, feedbacks: Sequence[Feedback], share: float) -> None:
        self.share += share
        heard = [feedback for feedback in feedbacks if feedback.losses]
        if len(heard) < self.size:
            return
        common = heard[0]
        for feedback in heard[1:]:
            common = common.on(feedback)
        if common.weight:
            sums = [feedback.on(common).mean * common.weight for feedback in heard]
            self._sums = [old + new for old, new in zip(self._sums or [0.0] * self.size, sums)]
            self._weight += common.weight

    def covers(self, cohorts: float) -> bool:
        return self.share > cohorts - SLACK

    def losses(self) -> list[float]:
        """Return each candidate's loss per sample; NaN for all if nobody had validation data."""
        return [total / self._weight for total in self._sums] or [math.nan] * self.size
