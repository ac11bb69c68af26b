"""Names the file of each saved log, and decides which files go when there are too many.

A name has all that choosing among the files needs, so there is no index and etcd holds nothing.
"""

import hashlib
import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hyperfed.logs.lines import last_time
from hyperfed.v1.inquiry_pb2 import SavedLog

ROOT = "logs"
JOB_BYTES, ARRAY_BYTES = 64 << 20, 1 << 30
LEAST_BYTES = 64 << 10
"""Each file counts as at least this much, which also limits their number."""
_PLAIN = re.compile(r"[a-z0-9][a-z0-9.-]*")


def short(name: str, length: int = 63) -> str:
    """Returns the name as it is in a file's name. Most are unchanged."""
    if len(name) <= length and _PLAIN.fullmatch(name):
        return name
    return hashlib.blake2b(name.encode(), digest_size=12).hexdigest()


def short_container(name: str) -> str:
    return short(name, 30)


class Entry(NamedTuple):
    """One saved log. The order of the fields is the stored format."""

    run: int
    """The run of its array, or 0 outside an array."""
    number: int
    """The index of its task in an array."""
    child: str
    attempt: int
    pod: str
    instance: str
    """Its pod's UID."""
    container: str
    default: int
    rank: int
    end: int
    """The time of its last line, in nanoseconds by the node's clock. 0 if it has none."""

    @classmethod
    def of(cls, saved: SavedLog, run: int) -> "Entry":
        origin, lines = saved.origin, saved.lines
        instance = short(lines.source.partition("/")[0], 36)
        names = short(lines.pod), instance, short_container(lines.container)
        kind = int(saved.default_container), saved.rank, last_time(lines.text)
        return cls(run, origin.index, short(origin.child), origin.attempt, *names, *kind)

    @classmethod
    def read(cls, name: str) -> "Entry | None":
        """Returns None for any other file, such as one that is being written."""
        try:
            run, number, child, attempt, pod, uid, container, *rest = name.split("_")
            default, rank, end = map(int, rest)
            names = pod, uid, container
            return cls(int(run), int(number), child, int(attempt), *names, default, rank, end)
        except ValueError:
            return None

    def path(self, owner: str) -> str:
        return f"{folder(owner)}{'_'.join(map(str, self))}"


def folder(owner: str) -> str:
    """`owner` is the UID of a workload, or of an array."""
    return f"{ROOT}/{short(owner)}/"


def charge(size: int) -> int:
    return max(size, LEAST_BYTES)


def surplus(sizes: Mapping[Entry, int]) -> list[Entry]:
    """Returns the files that take one job or array over its limit.

    Half of the room is for the latest logs. In the rest, failed containers come first, then each
    task's first pod, and then later logs before earlier ones.
    """
    limit = ARRAY_BYTES if any(entry.run for entry in sizes) else JOB_BYTES
    latest = sorted(sizes, key=lambda entry: (-entry.run, -entry.end))
    used = kept = 0
    while kept < len(latest) and used < limit // 2:
        used, kept = used + charge(sizes[latest[kept]]), kept + 1
    earlier = sorted(latest[kept:], key=lambda entry: entry.rank)
    return [entry for entry in earlier if (used := used + charge(sizes[entry])) > limit]


class Usage(NamedTuple):
    """What one job or array has in the store."""

    end: int
    owner: str
    namespace: str
    size: int


def evicted(usages: Iterable[Usage], limit: int) -> list[str]:
    """Returns the owners whose logs go to meet the hub's limit.

    It takes the oldest job of the namespace that has the most, so that none crowds out another.
    """
    jobs, sizes = defaultdict[str, list[Usage]](list), Counter[str]()
    for usage in sorted(usages, reverse=True):
        jobs[usage.namespace].append(usage)
        sizes[usage.namespace] += usage.size
    largest, excess = sorted((-size, name) for name, size in sizes.items()), sizes.total() - limit
    owners = []
    while excess > 0:
        size, namespace = largest[0]
        oldest = jobs[namespace].pop()
        heapq.heapreplace(largest, (size + oldest.size, namespace))
        owners.append(oldest.owner)
        excess -= oldest.size
    return owners
