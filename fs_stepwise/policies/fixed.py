"""No tuning: FedAvg, FedProx or FedOpt with the config's own setting."""

from __future__ import annotations

from fs_stepwise.federation.turn import Policy, Steps, Turn
from fs_stepwise.setting import Setting


class Fixed(Policy):
    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    def turn(self, turn: Turn) -> Steps:
        if self.current(turn).age >= turn.horizon:
            return
        (outcome,) = yield [turn.train(self.current(turn), self.setting)]
        self.model = turn.merge(self.current(turn), outcome)
