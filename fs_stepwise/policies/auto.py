"""The default policy: the paper's probes and feedback, with fair comparisons and a way back.

1. Screen: clients probe many settings from the initial weights, which moves no model.
2. Race: the best few train side by side, and half are dropped at a time.
3. Duel: now and then the leader meets a challenger that the probes suggest.
4. Guard: a round that harms the model is undone. The rate is annealed as the budget ends.
"""

from __future__ import annotations

import math
from collections import deque

from fs_stepwise.federation.turn import Outcome, Policy, Steps, Turn
from fs_stepwise.policies.guard import Guard
from fs_stepwise.policies.race import SLACK, Runner, Tally
from fs_stepwise.policies.screen import Screen, combined, moves
from fs_stepwise.searchers import Searcher
from fs_stepwise.setting import BATCH_SIZE, LR, STEPS, Setting
from fs_stepwise.space import Values

# Screening stops at this share of the budget, which only very short runs reach.
SCREEN_ENDS = 0.3
# The race has at most this many runners, and gets this share of what is left.
RUNNERS = 4
RACE_SHARE = 0.15
# Between duels the leader trains alone for this share of the budget, or for these rounds.
REST_SHARE = 0.06
LEAST_REST = 6
DUEL_ROUNDS = 3
# From this share of the budget on, the rate falls in a straight line to this share of itself.
ANNEAL_FROM = 0.7
ANNEAL_TO = 0.1
# Clients that must find fault with a model, or diverge, before a round is undone.
WITNESSES = 3
# A challenger that would have to win by more than this is not worth a duel.
HOPELESS = 0.25
# Probes are costly and their noise is paired, so in a grouped run this share of a cohort is enough.
PROBED_SHARE = 0.5


class Auto(Policy):
    def __init__(self, base: Setting, searcher: Searcher) -> None:
        self.setting = self._base = base
        self._space = searcher.space
        self._screen = Screen(searcher)
        self._guard = Guard()
        self._runners: list[Runner] = []
        self._tally = Tally()
        """The comparison under way. Turns that began under another one do not add to it."""
        self._until = 0.0
        """Rounds that each runner has yet to be given before that comparison is made."""
        self._rung = 0.0
        self._direction = +1
        """Whether the next challenger is to be bolder or gentler than the leader."""
        self._efforts = deque([LR, BATCH_SIZE, STEPS])
        self._handicap: float | None = None
        """During a duel, the share by which the challenger must win."""

    def turn(self, turn: Turn) -> Steps:
        if not self._runners and (
            turn.progress >= SCREEN_ENDS or turn.left < 2 or not self._screen.wave
        ):
            self._open_race(turn)
        if not self._runners:
            yield from self._probe(turn)
            return
        if len(self._runners) > 1 and turn.left < turn.share * (1.5 * len(self._runners) + 1):
            self._keep(self._runners[:1], turn)
        if len(self._runners) > 1 and self._until < SLACK:
            yield from self._judge(turn)
        if len(self._runners) == 1 or self._until >= SLACK:
            yield from self._train(turn)

    def _probe(self, turn: Turn) -> Steps:
        wave, tally = self._screen.wave, self._tally
        first, *others = map(self._base.with_values, wave)
        (outcome,) = yield [turn.train(self.current(turn), first, after=True, probes=tuple(others))]
        tally.add([outcome.after, *outcome.probes], turn.share)
        if tally is self._tally and tally.covers(PROBED_SHARE):
            turn.note("screen", candidates=wave, losses=tally.losses())
            self._screen.record(tally.losses())
            self._tally = Tally()

    def _open_race(self, turn: Turn) -> None:
        budget, start = RACE_SHARE * turn.left, self.current(turn)
        finalists = self._screen.finalists(max(1, min(RUNNERS, int(budget / 2.5))))
        self._rung = budget / max(1, math.ceil(math.log2(len(finalists))))
        self._guard.safe = start
        self._keep([Runner(values, start) for values in finalists], turn)

    def _judge(self, turn: Turn) -> Steps:
        runners, tally = self._runners, self._tally
        outcomes = yield [turn.evaluate(runner.model) for runner in runners]
        tally.add([outcome.before for outcome in outcomes], turn.share)
        if tally is not self._tally or not tally.covers(1):
            return
        scores = losses = tally.losses()
        if self._handicap is not None:
            scores = [losses[0], losses[1] + self._handicap * abs(losses[1])]
        kept = sorted(range(len(runners)), key=scores.__getitem__)[: (len(runners) + 1) // 2]
        turn.note(
            "race", candidates=[runner.values for runner in runners], losses=losses, kept=kept
        )
        won = self._handicap is not None and kept == [1]
        if self._handicap is not None and not won and self._direction < 0:
            self._efforts.rotate(-1)
        self._keep([runners[index] for index in kept], turn)
        if won:  # go on in the same direction, and soon
            self._direction *= -1
            self._until = DUEL_ROUNDS

    def _keep(self, runners: list[Runner], turn: Turn) -> None:
        self._runners, self._tally, self._handicap = runners, Tally(), None
        self.model = runners[0].model
        self._recommend(turn)
        alone = len(runners) == 1
        self._until = _rest(turn) if alone else max(1, min(5, int(self._rung / len(runners))))

    def _recommend(self, turn: Turn) -> None:
        """Late settings suit a trained model only, so they make poor constants."""
        if turn.progress < 0.5 or self.setting is self._base:
            self.setting = self._base.with_values(self._runners[0].values)

    def _train(self, turn: Turn) -> Steps:
        runners, tally = self._runners, self._tally
        alone = len(runners) == 1
        values, undone = runners[0].values, [runner.undone for runner in runners]
        scouting = alone and -PROBED_SHARE < self._until - SLACK < 0 and turn.left > 4 * DUEL_ROUNDS
        probes = moves(self._space, values, self._direction) if scouting else {}
        self._until -= turn.share
        settings = tuple(self._annealed(probe, turn) for probe in probes.values())
        details = {"before": alone, "after": bool(probes), "probes": settings}
        outcomes = yield [
            turn.train(r.model, self._annealed(r.values, turn), **details) for r in runners
        ]
        for runner, before, outcome in zip(runners, undone, outcomes):
            if runner.undone == before:  # or it started from a model that was rejected since
                self._advance(runner, outcome, turn)
        self.model = self._runners[0].model
        if scouting and tally is self._tally:
            self._scout(values, probes, outcomes[0], turn)

    def _advance(self, runner: Runner, outcome: Outcome, turn: Turn) -> None:
        sound = self._guard.approves(outcome.request.model, outcome.before, turn.share)
        if sound and not outcome.diverged:
            runner.model = turn.merge(runner.model, outcome)
            runner.witnesses.clear()
            return
        runner.witnesses.update(turn.clients)
        if len(runner.witnesses) < min(WITNESSES, len(outcome.before.counts)):
            return  # the fault may be these clients' own, so only their update is dropped
        runner.witnesses.clear()
        if not sound:
            runner.model = self._guard.safe
        runner.undone += 1
        runner.values = moves(self._space, runner.values, -1).get(LR, runner.values)
        self._tally, self._until = Tally(), max(self._until, 1)
        self._recommend(turn)
        turn.note(
            "undo", model=outcome.request.model.id, loss=outcome.before.mean, values=runner.values
        )

    def _scout(
        self, values: Values, probes: dict[str, Values], outcome: Outcome, turn: Turn
    ) -> None:
        """Add up the probes' evidence, and start a duel if any move looks better."""
        tally = self._tally
        tally.add([outcome.after, *outcome.probes], turn.share)
        if not tally.covers(PROBED_SHARE):
            return
        (leader,), bolder = self._runners, self._direction > 0
        challenger = combined(values, probes, tally.losses())
        # A client's own loss cannot show that the average gains from more effort, so a bolder
        # challenger always has more of one kind: the same kind for as long as it wins.
        efforts = [key for key in self._efforts if key in probes]
        if bolder and efforts:
            challenger[efforts[0]] = probes[efforts[0]][efforts[0]]
        self._direction *= -1
        # Gentler training looks better at once and loses later, for as long as the loss is falling.
        gain = self._guard.gain_since_asked()
        rests_ahead = max(0.0, ANNEAL_FROM - turn.progress) * turn.left / _rest(turn)
        handicap = 0.0 if bolder else gain * rests_ahead / 2
        if challenger == values or handicap > HOPELESS:
            self._keep([leader], turn)
            return
        self._runners, self._tally = [leader, Runner(challenger, leader.model)], Tally()
        self._until, self._handicap = DUEL_ROUNDS, handicap

    def _annealed(self, values: Values, turn: Turn) -> Setting:
        if LR in values and turn.progress > ANNEAL_FROM:
            cooled = (turn.progress - ANNEAL_FROM) / (1 - ANNEAL_FROM)
            rates, rate = self._space[LR], values[LR] * (1 - (1 - ANNEAL_TO) * cooled)
            values = {**values, LR: rates.from_unit(rates.to_unit(rate))}
        return self._base.with_values(values)


def _rest(turn: Turn) -> float:
    return max(LEAST_REST, round(REST_SHARE * turn.budget))
