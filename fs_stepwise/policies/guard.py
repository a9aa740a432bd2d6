"""Noticing that a round has harmed the model, from losses that come free with the next one."""

from __future__ import annotations

import math

from fs_stepwise.federation.feedback import Feedback
from fs_stepwise.federation.turn import Handle

# A model is harmed if its loss is this many times what the same clients last reported.
HARM = 1.5
# The same for clients never heard before, whose loss can only be compared with other clients'.
HARM_UNPAIRED = 3.0
# Validation samples below which a rise must be larger still to be believed.
FEW_SAMPLES = 30


class Guard:
    def __init__(self) -> None:
        self.safe: Handle | None = None
        """The latest model that was seen to be sound."""
        self._last: dict[int, float] = {}
        self._level = math.inf

    def reset(self, model: Handle) -> None:
        self.safe = model
        self._last.clear()

    def approves(self, model: Handle, feedback: Feedback) -> bool:
        """Judge `model` by its loss, and remember it if it is sound."""
        if not feedback.losses:
            return True
        counts, last = feedback.counts, self._last
        allowed = sum(
            counts[client] * (HARM * max(last[client], self._level / 4) if client in last else HARM_UNPAIRED * self._level)
            for client in feedback.losses
        )
        allowed *= (1 + FEW_SAMPLES / feedback.weight) / feedback.weight
        if not feedback.mean < allowed + 1e-3:
            # If the sound model is no better on these clients, the next verdict is kinder.
            self._level *= 1.2
            return False
        last.update(feedback.losses)
        self._level = feedback.mean if math.isinf(self._level) else self._level + 0.3 * (feedback.mean - self._level)
        if self.safe is None or model.step >= self.safe.step:
            self.safe = model
        return True
