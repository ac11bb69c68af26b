"""Defaults and validates Queues as Volcano's webhooks do: amounts, the hierarchy and deletions."""

from collections import Counter
from collections.abc import Iterator, Mapping

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import key_of, status_of
from hyperfed_sandbox.standin.volcano.queues import ROOT, children_of, parent_of, share_of, state_of

_MAX_DEPTH = 5
_SHARES = ("guarantee", "deserved", "capability")


def with_defaults(spec: Json) -> Json:
    return {"reclaimable": True} | spec | {"weight": spec.get("weight") or 1}


def check(old: Json | None, new: Json, queues: Mapping[str, Json]) -> list[str]:
    faults = list(_check_amounts(new))
    if state_of(new) not in ("", "Open", "Closed"):
        faults.append(f"a queue that is {state_of(new)} can't be changed")
    moved = old is None or parent_of(old) != parent_of(new)
    resized = old is not None and any(share_of(old, f) != share_of(new, f) for f in _SHARES)
    if moved and not faults:
        faults += _check_parent(new, queues)
    if (moved or resized) and not faults:
        name = key_of(new)[1]
        faults += ["the root queue's amounts can't be changed"] if old and name == ROOT else []
        tree = {**queues, name: new}
        for head in {name, parent_of(new)} - {"", ROOT}:
            faults += _check_sums(head, tree)
        faults += _check_capabilities(name, tree)
    return faults


def check_deletion(name: str, queues: Mapping[str, Json]) -> list[str]:
    if name in ("default", ROOT):
        return [f"the queue {name} can't be deleted"]
    children = ", ".join(sorted(key_of(child)[1] for child in children_of(name, queues)))
    return [f"the queue {name} can't be deleted before its children {children}"] if children else []


def _check_amounts(queue: Json) -> Iterator[str]:
    guarantee, deserved, capability = (share_of(queue, field) for field in _SHARES)
    for field in _SHARES:
        yield from (f"{field}[{r}] is negative" for r, n in share_of(queue, field).items() if n < 0)
    for resource, amount in guarantee.items():
        if resource not in deserved or deserved[resource] < amount:
            yield f"deserved[{resource}] must be at least guarantee[{resource}]"
    for resource, amount in deserved.items():
        if amount > capability.get(resource, amount):
            yield f"deserved[{resource}] must be at most capability[{resource}]"


def _ancestors(queue: Json, queues: Mapping[str, Json]) -> list[str]:
    """Nearest first and without the root, up to one that is missing or too far away."""
    names: list[str] = []
    while (name := parent_of(queue)) not in ("", ROOT) and len(names) < _MAX_DEPTH:
        names.append(name)
        queue = queues.get(name, {})
    return names


def _check_parent(queue: Json, queues: Mapping[str, Json]) -> Iterator[str]:
    name, ancestors = key_of(queue)[1], _ancestors(queue, queues)
    if name in ancestors:
        yield f"the queue {name} can't be its own ancestor"
    elif len(ancestors) >= _MAX_DEPTH:
        yield f"the queue {name} would lie more than {_MAX_DEPTH} levels deep"
    elif ancestors and ancestors[-1] not in queues:
        yield f"the parent queue {ancestors[-1]} is not found"
    elif ancestors and _is_busy_leaf(ancestors[0], queues):
        yield f"the queue {ancestors[0]} can't get a first child while it has running jobs"


def _is_busy_leaf(name: str, queues: Mapping[str, Json]) -> bool:
    return bool(status_of(queues[name]).get("running")) and not children_of(name, queues)


def _check_sums(head: str, queues: Mapping[str, Json]) -> Iterator[str]:
    for field in ("guarantee", "deserved"):
        total = sum(
            (Counter(share_of(c, field)) for c in children_of(head, queues)), Counter[str]()
        )
        for resource in sorted(total - Counter(share_of(queues.get(head, {}), field))):
            yield f"the children of {head} have more {field}[{resource}] than it has"


def _check_capabilities(name: str, queues: Mapping[str, Json]) -> Iterator[str]:
    for lower, queue in queues.items():
        for upper in _ancestors(queue, queues):
            limits = share_of(queues.get(upper, {}), "capability") if name in (lower, upper) else {}
            for resource, amount in share_of(queue, "capability").items():
                if 0 < limits.get(resource, 0) < amount:
                    yield f"{lower} has more capability[{resource}] than its ancestor {upper}"
