"""Looks up a job by its name alone. The work is bounded, however many jobs there are."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import islice

from hyperfed.arrays.tasks import split_short_name
from hyperfed.registry import KINDS, Kind, kinds_added_by
from hyperfed.v1.api_pb2 import FindJobResponse
from hyperfed_services.access.roles import Caller, Role
from hyperfed_services.store.format import Name
from hyperfed_services.store.listers import Listers
from hyperfed_services.store.lookup import definitions

_NEARBY, _BEFORE = 200, 50
_NAMESPACES_SEARCHED, _NAMESPACES_NAMED = 2000, 5


def find_job(listers: Listers, caller: Caller, name: Name, *, nearby: bool) -> FindJobResponse:
    every = dict.fromkeys([*KINDS, *kinds_added_by(definitions(listers))])
    kinds = [kind for kind in every if kind.runs and listers.objects[kind]]
    found = FindJobResponse(kinds=[kind.key for kind in kinds if _has(listers, kind, name)])
    if nearby or not found.kinds:
        found.nearby.extend(sorted({n for kind in kinds for n in _nearby(listers, kind, name)}))
    if not found.kinds:
        places = islice(_places(listers, caller, kinds), _NAMESPACES_SEARCHED)
        others = {other for kind, other in places if _has(listers, kind, (other, name[1]))}
        found.other_namespaces.extend(sorted(others)[:_NAMESPACES_NAMED])
    return found


def _has(listers: Listers, kind: Kind, name: Name) -> bool:
    """A task's name counts even while it has no job, since its logs may still be there."""
    if short := split_short_name(name[1]):
        array = listers.objects[kind].get((name[0], short[0]))
        return bool(array and array.array)
    return name in listers.objects[kind]


def _nearby(listers: Listers, kind: Kind, name: Name) -> list[str]:
    names, table = listers.names(kind), listers.objects[kind]
    first, end = bisect_left(names, (name[0], "")), _end_of(names, name[0])
    start = max(first, min(bisect_left(names, name) - _BEFORE, end - _NEARBY))
    window = names[start : min(start + _NEARBY, end)]
    return [each[1] for each in window if not table[each].array_task]


def _places(listers: Listers, caller: Caller, kinds: Sequence[Kind]) -> Iterator[tuple[Kind, str]]:
    """Yields each kind with the namespaces in which the caller may see it."""
    for kind in kinds:
        if not caller.allows(Role.VIEWER):
            yield from ((kind, namespace) for namespace in caller.roles)
            continue
        names, at = listers.names(kind), 0
        while at < len(names):
            yield kind, names[at][0]
            at = _end_of(names, names[at][0])


def _end_of(names: Sequence[Name], namespace: str) -> int:
    return bisect_left(names, (namespace + "\0", ""))
