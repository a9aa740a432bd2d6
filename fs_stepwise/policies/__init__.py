"""Policies decide from feedback what to try next."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from fs_stepwise.federation.turn import Policy
from fs_stepwise.optimisers import Problem
from fs_stepwise.optimisers.climb import climb
from fs_stepwise.optimisers.halving import halving
from fs_stepwise.optimisers.whole import whole_runs
from fs_stepwise.policies.auto import Auto
from fs_stepwise.policies.fedex import FedEx, FedExAlone
from fs_stepwise.policies.fedpop import FedPop
from fs_stepwise.policies.paper import Paper
from fs_stepwise.policies.rates import Annealed, Cosine, Hypergradient
from fs_stepwise.policies.scripted import Course
from fs_stepwise.policies.trials import Trials
from fs_stepwise.searchers import Searcher
from fs_stepwise.setting import Setting

_OWN: dict[str, Callable[[Setting, Searcher], Policy]] = {
    "auto": Auto,
    "paper": Paper,
    "fedpop": FedPop,
}
# What picks the trials, and how each of them trains.
_WRAPPED = {
    "auto": (climb, Annealed),  # when the budget pays for two models of the greatest length
    "search": (whole_runs, Course),
    "halving": (halving, Course),
    "cosine": (halving, Cosine),
    "hypergradient": (halving, Hypergradient),
    "fedex": (whole_runs, FedExAlone),
    "fedex_halving": (halving, FedEx),
}


def make_policy(
    name: str, base: Setting, searcher: Searcher, problem: Problem, resumes: bool = True
) -> Policy:
    """Return one of the policies that search."""
    if name in _OWN and not (name == "auto" and problem.budget >= 2 * problem.top):
        return _OWN[name](base, searcher)
    optimiser, course = _WRAPPED[name]
    return Trials(base, partial(optimiser, searcher=searcher), problem, course, resumes)
