"""Provides virtual time, the only source of randomness, and the trace of a run."""

import heapq
import itertools
import random
from collections import Counter

_EPOCH = 1_900_000_000


class Violation(AssertionError):
    def __init__(self, promise, text):
        super().__init__(f"promise {promise}: {text}")
        self.promise = promise


class Timeline:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.now = 0.0
        self.trace = []
        self.tally = Counter()
        self.stormy = True
        """Whether faults still occur."""
        self._events = []
        self._serial = itertools.count()

    def at(self, when, action, *args):
        heapq.heappush(self._events, (max(when, self.now), next(self._serial), action, args))

    def after(self, least, most, action, *args):
        self.at(self.now + self.random.uniform(least, most), action, *args)

    def run(self, seconds):
        end, events = self.now + seconds, self._events
        for _ in range(200_000):
            if not events or events[0][0] > end:
                self.now = end
                return
            self.now, _, action, args = heapq.heappop(events)
            action(*args)
        raise Violation(8, "something spins")

    def chance(self, probability):
        return self.random.random() < probability

    def mishap(self, name, probability, who):
        """Whether this fault strikes now."""
        if struck := self.stormy and self.chance(probability):
            self.count(f"fault: {name}", who)
        return struck

    def log(self, who, text):
        self.trace.append((self.now, who, text))

    def count(self, what, who, detail=""):
        self.tally[what] += 1
        self.log(who, f"{what} {detail}".strip())

    def new_uid(self, prefix):
        return f"{prefix}.{next(self._serial)}"


class Clock:
    """A machine's own time: minutes off, and up to 0.2% fast or slow."""

    def __init__(self, timeline):
        self._timeline = timeline
        self._offset = _EPOCH + timeline.random.uniform(-600, 600)
        self._rate = timeline.random.uniform(0.998, 1.002)

    def __call__(self):
        return self._offset + self._timeline.now * self._rate

    def when(self, reading):
        """The true time just after it shows this."""
        return (reading - self._offset) / self._rate + 1e-4


class Alarm:
    """Runs an action once, at the earliest time that it was set for."""

    def __init__(self, timeline, action):
        self._timeline, self._action, self._due = timeline, action, None

    def set(self, when):
        if self._due is None or when < self._due:
            self._due = when
            self._timeline.at(when, self._ring, when)

    def within(self, seconds):
        self.set(self._timeline.now + seconds)

    def _ring(self, when):
        if when == self._due:
            self._due = None
            self._action()


class Periods:
    """The stretches of time in which something held."""

    def __init__(self, timeline):
        self._timeline, self._past, self._since = timeline, [], None

    def __bool__(self):
        return self._since is not None

    def set(self, holds):
        if holds and self._since is None:
            self._since = self._timeline.now
        elif not holds and self._since is not None:
            self._past.append((self._since, self._timeline.now))
            self._since = None

    def begin_anew(self, since, least):
        """End this one, forgetting it if it was shorter than `least`, and backdate the next."""
        if self._timeline.now - self._since >= least:
            self.set(False)
        self._since = since

    def longest(self, since):
        """The length of the longest that reached past `since`, or -1."""
        periods = [*self._past, *([(self._since, self._timeline.now)] if self else [])]
        return max((end - start for start, end in periods if end >= since), default=-1)

    def held(self, since):
        return self.longest(since) >= 0
