"""The method of arXiv 2411.12244. `docs/method.md` lists the choices that it leaves open."""

from __future__ import annotations

import math

from fs_stepwise.federation.turn import Policy, Steps, Turn
from fs_stepwise.searchers import Searcher
from fs_stepwise.setting import Setting

# The searcher remembers the reports of this many turns: the paper's "latest feedback".
LATEST_TURNS = 5


class Paper(Policy):
    def __init__(self, base: Setting, searcher: Searcher) -> None:
        self.setting = self._base = base
        self._searcher = searcher
        self._space = searcher.space
        searcher.memory = LATEST_TURNS * (len(self._space.varying) + 1)

    def turn(self, turn: Turn) -> Steps:
        values = (
            self._searcher.ask()
            or self._searcher.best()
            or self._space.from_unit([0.5] * len(self._space))
        )
        probes = [self._space.neighbour(values, key, +1) for key in self._space.varying]
        settings = tuple(map(self._base.with_values, probes))
        setting = self._base.with_values(values)
        (local,) = yield [turn.train(self.current(turn), setting, after=True, probes=settings)]
        self.model = turn.merge(self.current(turn), local)
        (merged,) = yield [turn.evaluate(self.model)]

        score = blend(local.after.mean, merged.before.mean, len(merged.before.losses))
        if local.diverged:
            score = math.inf
        if math.isnan(score):  # none of these clients has validation data
            return
        self._searcher.tell(values, score)
        for probe, feedback in zip(probes, local.probes):
            if feedback.losses and math.isfinite(local.after.mean):
                self._searcher.tell(probe, score + feedback.mean - local.after.on(feedback).mean)
        self.setting = self._base.with_values(self._searcher.best() or values)
        turn.note(
            "feedback",
            values=values,
            local=local.after.mean,
            merged=merged.before.mean,
            score=score,
        )


def blend(local: float, merged: float, clients: int) -> float:
    """Weigh the clients' mean local loss once, and the merged model's loss once for each client."""
    if math.isnan(local) or math.isnan(merged):
        return merged if math.isnan(local) else local
    return (local + clients * merged) / (1 + clients)
