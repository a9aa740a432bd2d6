"""What the server has learnt of each client's speed from the times of its answers."""

from __future__ import annotations

from collections import deque

from fs_stepwise.federation.jobs import ClientJob, Population, Report, Train, shares_of

# The weight of the newest observation. High, so that estimates follow drift.
SMOOTHING = 0.7


class Speeds:
    """Models an answer's time as transfers x `link` + forward passes x `pace`.

    Dividing by the work asked for keeps a heavy setting, or a large data set, from being
    mistaken for a slow device.
    """

    def __init__(self, population: Population, window: int) -> None:
        self._population = population
        self._known: dict[int, tuple[float, float]] = {}
        self._recent: deque[int] = deque(maxlen=window)
        self._size = sum(population.train) / len(population.train)
        self._passes = 3.0

    def __contains__(self, client: int) -> bool:
        return client in self._known

    def observe(self, job: ClientJob, report: Report) -> None:
        if not isinstance(job, Train):
            return
        shares = dict(zip(job.clients, job.shares))
        for client, seconds, busy in zip(report.clients, report.seconds, report.busy):
            load = self._population.load(job, client, shares[client])
            seen = (seconds - busy) / 2, busy / max(load, 1.0)
            link, pace = self._known.get(client, seen)
            self._known[client] = (
                link + SMOOTHING * (seen[0] - link),
                pace + SMOOTHING * (seen[1] - pace),
            )
            self._recent.append(client)
            size = max(1, self._population.train[client])
            self._passes = 3 * self._population.local_work(client, job.setting).samples / size
        for client in shares.keys() - set(report.clients):
            self._known.pop(client, None)  # it may have slowed down: measure it again

    def parts(self, job: ClientJob, client: int, share: float = 1.0) -> tuple[float, float]:
        """Return the seconds that `job` should take a known client to transfer, and to compute."""
        link, pace = self._known[client]
        return link * (1 + isinstance(job, Train)), pace * self._population.load(job, client, share)

    def longest(self, job: ClientJob) -> float:
        pairs = zip(job.clients, shares_of(job))
        return max(sum(self.parts(job, client, share)) for client, share in pairs)

    def usual(self, client: int, size: float | None = None) -> float:
        """Return a known client's seconds for a plain round under the latest setting."""
        link, pace = self._known[client]
        return 2 * link + pace * self._passes * (size or self._population.train[client])

    def recent(self) -> list[int]:
        """Return the known clients among those that answered last."""
        return [client for client in dict.fromkeys(self._recent) if client in self._known]

    def spread(self) -> float:
        """Return how many times longer a slow device takes than a fast one, for equal work."""
        times = sorted(self.usual(client, self._size) for client in self.recent())
        tail = len(times) // 20
        return times[-1 - tail] / times[tail] if times and times[tail] > 0 else 1.0
