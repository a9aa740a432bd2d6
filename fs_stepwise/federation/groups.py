"""Which clients work together, how much each does, and what a group's update weighs."""

from __future__ import annotations

import math
import random
import statistics

from fs_stepwise.federation.jobs import ClientJob, Population, Report, Train
from fs_stepwise.federation.speeds import Speeds
from fs_stepwise.keys import random_key, sample_clients

# `auto` keeps one group until slow devices take this many times as long as fast ones,
# and adds a group for each further such factor.
SPREAD_PER_GROUP = 1.7
# Cohorts' worth of clients among which a group's members are matched by speed.
WAITING_ROOM = 3
# A group is waited for this many times as long as expected, and some seconds more.
PATIENCE = 3.0
GRACE = 2.0
LEAST_WORK = 0.25
BOOST = 1.0
FADE = 0.7
QUANTILE = 0.5
DISCOUNT = 0.5


class Grouping:
    """Synchronous rounds: one cohort at a time, drawn uniformly."""

    def __init__(self, population: Population, cohort: int, seed: int) -> None:
        self.population = population
        self.cohort = cohort
        self.seed = seed
        self.busy: set[int] = set()
        self.formed = 0
        self._started = 0
        self._misses: dict[int, int] = {}
        self._benched: dict[int, int] = {}

    def form(self, most: int) -> tuple[int, ...]:
        """Return a group of at most `most` clients to start now, or none."""
        clients = self._choose()
        if not clients or len(clients) > most:
            return ()
        self.busy.update(clients)
        self.formed += 1
        self._started += len(clients)
        return clients

    def release(self, clients: tuple[int, ...]) -> None:
        self.busy.difference_update(clients)

    def observe(self, job: ClientJob, report: Report) -> None:
        """Rest a client that keeps missing its jobs, for twice as long each time."""
        if len(report.clients) == len(job.clients) and not self._misses:
            return
        answered = set(report.clients)
        for client in job.clients:
            if client in answered:
                self._misses.pop(client, None)
                self._benched.pop(client, None)
            else:
                misses = self._misses[client] = self._misses.get(client, 0) + 1
                if misses > 1:
                    self._benched[client] = self._started + self.cohort * 2 ** min(misses - 1, 6)

    def work(self, job: Train, progress: float) -> tuple[float, ...]:
        """Return the share of its local batches that each client runs; empty for all."""
        return ()

    def deadline(self, job: ClientJob) -> float:
        return math.inf

    def weight(
        self, group: tuple[int, ...], merged: object, staleness: float, progress: float
    ) -> float:
        """Return the weight of an update by the `merged` clients of `group`."""
        return 1.0

    def _choose(self) -> tuple[int, ...]:
        if self.busy:
            return ()
        drawn = sample_clients(self.seed, self.formed, len(self.population.train), self.cohort)
        return tuple(filter(self._available, drawn)) or drawn if self._benched else drawn

    def _available(self, client: int) -> bool:
        return self._benched.get(client, 0) <= self._started


class SpeedGroups(Grouping):
    """Several groups at once, each of clients that should finish together.

    A cohort's worth of clients is at work at any time. Clients queue in random order. The first
    in the queue leads the next group and takes along those nearest to it in expected time, so
    groups follow drifting speeds and a slow client has as many turns as a fast one. A client
    that has never been timed goes alone, so that it holds nobody up.
    """

    def __init__(self, population: Population, cohort: int, seed: int, groups: int | None) -> None:
        """`groups` is None to choose their number from the spread of speeds."""
        super().__init__(population, cohort, seed)
        self._fixed = groups
        self.groups = groups or 1
        self.speeds = Speeds(population, window=4 * cohort)
        self._queue: list[int] = []
        self._random = random.Random(random_key(seed, "queue"))
        self._cohort_samples = cohort * sum(population.train) / len(population.train)

    def form(self, most: int) -> tuple[int, ...]:
        clients = super().form(most)
        self._queue = [client for client in self._queue if client not in clients]
        return clients

    def observe(self, job: ClientJob, report: Report) -> None:
        super().observe(job, report)
        self.speeds.observe(job, report)
        if self._fixed is None:
            steps = math.log(self.speeds.spread(), SPREAD_PER_GROUP)
            self.groups = min(self.cohort, 1 + int(steps))

    def work(self, job: Train, progress: float) -> tuple[float, ...]:
        """Shorten the work of clients that would be slower than most, less so as the run goes on."""
        if self.groups == 1 or not self._timed(job) or progress >= FADE:
            return ()
        times = sorted(sum(self.speeds.parts(job, client)) for client in self.speeds.recent())
        target = times[int(QUANTILE * len(times))] if times else math.inf
        least = LEAST_WORK + (1 - LEAST_WORK) * progress / FADE
        shares = []
        for client in job.clients:
            transfer, compute = self.speeds.parts(job, client)
            fits = (target - transfer) / compute if compute else 1.0
            shares.append(round(min(1.0, max(least, fits)), 3))
        return tuple(shares) if min(shares) < 1 else ()

    def deadline(self, job: ClientJob) -> float:
        if self.groups == 1 or len(job.clients) == 1 or not self._timed(job):
            return math.inf
        return PATIENCE * self.speeds.longest(job) + GRACE

    def weight(
        self, group: tuple[int, ...], merged: object, staleness: float, progress: float
    ) -> float:
        if not staleness and len(self.busy) == len(group) and (self.groups == 1 or len(group) == self.cohort):
            return 1.0
        share = sum(self.population.train[client] for client in merged) / self._cohort_samples
        boost = 1 + BOOST * max(0.0, 1 - progress / FADE)
        return min(1.0, share * boost * (2 / (1 + staleness)) ** DISCOUNT)

    def _timed(self, job: ClientJob) -> bool:
        return all(client in self.speeds for client in job.clients)

    def _choose(self) -> tuple[int, ...]:
        if self.groups == 1:
            return super()._choose()
        free = self.cohort - len(self.busy)
        self._fill_queue()
        if not free or not self._queue:
            return super()._choose()
        leader = self._queue[0]
        if leader not in self.speeds:
            return (leader,)
        size = round(self.cohort / self.groups)
        if free < size and len(self.busy) and free < (size + 1) // 2:
            return ()
        usual = self.speeds.usual
        time = usual(leader)
        peers = [
            client
            for client in self._queue[1:]
            if client in self.speeds
            and time / SPREAD_PER_GROUP <= usual(client) <= time * SPREAD_PER_GROUP
        ]
        peers.sort(key=lambda client: abs(usual(client) - time))
        return tuple(sorted([leader, *peers[: min(size, free) - 1]]))

    def _fill_queue(self) -> None:
        population, room = len(self.population.train), WAITING_ROOM * self.cohort
        if len(self._queue) < room:
            taken = self.busy.union(self._queue)
            drawn = self._random.sample(range(population), min(population, room + self.cohort))
            fresh = [c for c in drawn if c not in taken and self._available(c)]
            self._queue += fresh[: room - len(self._queue)]
