"""The default policy: the paper's probes and feedback, with fair comparisons and a way back.

1. Screen: clients probe many proposals from the initial weights, which moves no model.
2. Race: the best few train side by side, and half are dropped at a time.
3. Duel: now and then the leader meets one challenger, which probes pick from its neighbours.
4. Guard: a round that harms the model is undone. The rate is annealed as the budget ends.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

from fs_stepwise.federation.turn import Outcome, Policy, Steps, Turn
from fs_stepwise.policies.guard import Guard
from fs_stepwise.policies.race import Runner, Tally
from fs_stepwise.searchers import Searcher
from fs_stepwise.setting import BATCH_SIZE, LR, STEPS, Setting
from fs_stepwise.space import Values

P = dict(SCREEN=2, WAVE=10, OPEN=0.15, DUEL=0.15, HORIZON=3, ANNEAL=0.6, FLOOR=0.1, MARGIN=0.05, STEP=0.4, K=8, PROBE=1)


class Auto(Policy):
    def __init__(self, base: Setting, searcher: Searcher) -> None:
        self.setting = self._base = base
        self._searcher = searcher
        self._space = searcher.space
        self._guard = Guard()
        self._runners: list[Runner] = []
        self._screened: list[tuple[float, Values]] = []
        self._candidates: list[Values] = []
        self._tally = Tally(0)
        self._waves = 0
        self._horizon = 0.0
        self._until = 0.0
        """Rounds that each runner has yet to train before the next cut, or the next duel."""
        self._duelling = False
        self._duels = 0
        self._epoch = 0

    def turn(self, turn: Turn) -> Steps:
        if not self._runners:
            yield from self._screen(turn)
            return
        if turn.left < turn.share * (1.5 * len(self._runners) + 1):
            self._keep(self._runners[:1], turn)
        if len(self._runners) > 1 and self._until <= 1e-9:
            yield from self._judge(turn)
        yield from self._train(turn)

    def _screen(self, turn: Turn) -> Steps:
        """Each wave of proposals knows how the earlier ones did."""
        start = self.current(turn)
        if not self._candidates:
            proposals = [self._searcher.ask() for _ in range(P["WAVE"])]
            self._candidates = _distinct([v for v in proposals if v]) or [self._screened[0][1]]
            self._tally = Tally(len(self._candidates))
        candidates, tally = self._candidates, self._tally
        first, *others = map(self._base.with_values, candidates)
        (outcome,) = yield [turn.train(start, first, after=True, probes=tuple(others))]
        if tally is not self._tally:
            return
        tally.add([outcome.after, *outcome.probes], turn.share)
        short = turn.left < 8
        if not (tally.complete or short):
            return
        losses = [math.inf if math.isnan(loss) else loss for loss in tally.losses()]
        for values, loss in zip(candidates, losses):
            self._searcher.tell(values, loss)
        turn.note("screen", candidates=candidates, losses=losses)
        self._screened = sorted([*self._screened, *zip(losses, candidates)], key=lambda pair: pair[0])
        self._candidates, self._tally = [], Tally(0)
        self._waves += 1
        if self._waves >= P["SCREEN"] or short:
            self._open_race(turn)
            if turn.left < 1:
                self.model = turn.merge(start, outcome)

    def _open_race(self, turn: Turn) -> None:
        budget = P["OPEN"] * turn.left
        size = max(1, min(P["K"], int(budget / 3)))
        ranked = _distinct([values for _, values in self._screened])
        runners = [Runner(values, self.current(turn)) for values in ranked[:size]]
        self._rung = budget / max(1, math.ceil(math.log2(size)))
        self._guard.reset(self.current(turn))
        self._keep(runners, turn)

    def _judge(self, turn: Turn) -> Steps:
        runners, tally = self._runners, self._tally
        outcomes = yield [turn.evaluate(runner.model) for runner in runners]
        if tally is not self._tally:
            return
        tally.add([outcome.before for outcome in outcomes], turn.share)
        if not tally.complete:
            return
        losses = tally.losses()
        scores = list(losses)
        if self._duelling and self._effort(runners[1].values) < self._effort(runners[0].values):
            scores[1] *= 1 + P["MARGIN"] * max(0.0, 1 - turn.progress / P["ANNEAL"])
        order = sorted(range(len(runners)), key=scores.__getitem__)
        kept = order[: (len(runners) + 1) // 2]
        turn.note("race", candidates=[runner.values for runner in runners], losses=losses, kept=kept)
        self._keep([runners[index] for index in kept], turn)

    def _keep(self, runners: list[Runner], turn: Turn) -> None:
        if runners == self._runners:
            return
        self._runners, self._tally = runners, Tally(len(runners))
        self._duelling = False
        self.model = runners[0].model
        if turn.progress < P["ANNEAL"] or self.setting is self._base:
            self.setting = self._base.with_values(runners[0].values)
        if len(runners) > 1:
            self._until = max(1, min(10, int(self._rung / len(runners))))
        else:
            self._until = (P["HORIZON"] + 1.5) / P["DUEL"] - 2 * P["HORIZON"] if self._duels else P["HORIZON"]

    def _train(self, turn: Turn) -> Steps:
        runners = list(self._runners)
        alone = len(runners) == 1
        neighbours: list[Values] = []
        if alone and self._until <= 1e-9 and turn.left > 4 * P["HORIZON"]:
            self._until = math.inf
            neighbours = self._neighbours(runners[0].values)
        probes = tuple(self._annealed(values, turn) for values in neighbours) if P["PROBE"] else ()
        epoch = self._epoch
        outcomes = yield [
            turn.train(r.model, self._annealed(r.values, turn), before=alone, probes=probes)
            for r in runners
        ]
        if epoch == self._epoch:
            for runner, outcome in zip(runners, outcomes):
                if runner in self._runners:
                    self._advance(runner, outcome, turn)
        if runners == self._runners:
            self._until -= turn.share
        if neighbours:
            self._challenge(neighbours, outcomes[0], turn)
        self.model = self._runners[0].model

    def _advance(self, runner: Runner, outcome: Outcome, turn: Turn) -> None:
        sound = self._guard.approves(outcome.request.model, outcome.before)
        if sound and not outcome.diverged:
            runner.model = turn.merge(runner.model, outcome)
            return
        if not sound and self._guard.safe:
            runner.model = self._guard.safe
            self._epoch += 1
        if LR in self._space:
            runner.values = {**runner.values, LR: self._space[LR].step(runner.values[LR], -1, 0.3)}
        turn.note("undo", model=outcome.request.model.id, loss=outcome.before.mean, values=runner.values)

    def _neighbours(self, values: Values) -> list[Values]:
        self._duels += 1
        space = self._space
        if P["PROBE"] == 2:
            direction = 1 if self._duels % 2 else -1
            return [space.neighbour(values, key, direction, P["STEP"] if key == LR else 1) for key in space.varying]
        if P["PROBE"] == 0:
            return [space.neighbour(values, LR, 1 if self._duels % 2 else -1, P["STEP"])]
        return _distinct([space.neighbour(values, key, d, P["STEP"] if key == LR else 1) for key in space.varying for d in (1, -1)])

    def _challenge(self, neighbours: Sequence[Values], outcome: Outcome, turn: Turn) -> None:
        leader = self._runners[0]
        losses = [feedback.mean for feedback in outcome.probes] or [0.0]
        values = neighbours[min(range(len(losses)), key=losses.__getitem__)]
        self._runners = [leader, Runner(values, leader.model)]
        self._tally, self._until, self._duelling = Tally(2), P["HORIZON"], True

    def _annealed(self, values: Values, turn: Turn) -> Setting:
        if LR in values and turn.progress > P["ANNEAL"]:
            cooled = (turn.progress - P["ANNEAL"]) / (1 - P["ANNEAL"])
            lr = self._space[LR]
            values = {**values, LR: lr.from_unit(lr.to_unit(values[LR] * (1 - (1 - P["FLOOR"]) * cooled)))}
        return self._base.with_values(values)

    def _effort(self, values: Values) -> float:
        setting = self._base.with_values(values)
        return setting.lr * setting.steps / setting.batch_size / (1 - setting.momentum)


def _distinct(candidates: Sequence[Values]) -> list[Values]:
    return list({tuple(values.values()): values for values in candidates}.values())
