"""An optimiser: try random settings briefly, and finish only those that beat every earlier one."""

import random

from fs_stepwise.optimisers import Trial


def optimise(problem):
    generator, record = random.Random(problem.seed), float("inf")
    while True:
        trial = Trial(problem.space.from_unit([generator.random() for _ in problem.space]))
        yield {trial: problem.rungs[0]}
        if trial.best() < record:
            record = trial.best()
            yield {trial: problem.top}  # it resumes, and pays only for the new rounds
