"""kube-scheduler, which binds pods one by one, and its build with the coscheduling plugin."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from hyperfed.jsontypes import Json
from hyperfed.pods import amounts
from hyperfed_sandbox.standin.objects import COSCHEDULING, key_of, phase_of, status_of
from hyperfed_sandbox.standin.plan import Write
from hyperfed_sandbox.standin.scheduling.binding import Binder
from hyperfed_sandbox.standin.scheduling.pod_info import Claim

DEFAULT = "default-scheduler"
PLUGINS = "scheduler-plugins-scheduler"

_Address = tuple[str, str, str]
"""A PodGroup's kind, namespace and name."""


def schedule_others(
    binder: Binder, claims: list[Claim], cogroups: Mapping[str, Iterable[Json]]
) -> None:
    """`cogroups` has the PodGroups of each API that is served. With none, no plugin runs."""
    groups = {(kind, *key_of(group)): group for kind in cogroups for group in cogroups[kind]}
    siblings = defaultdict[_Address, list[Claim]](list)
    for claim in claims:
        if address := _address(claim, cogroups):
            siblings[address].append(claim)
    running = (DEFAULT, PLUGINS) if cogroups else (DEFAULT,)
    waiting = [c for c in claims if c.state == "Pending" and c.scheduler in running]
    tried = set()
    for claim in sorted(waiting, key=_rank):
        address = _address(claim, cogroups) if claim.scheduler == PLUGINS else None
        if address is None:
            binder.allocate_alone(claim)
        elif address not in groups:
            binder.hold(claim, "PodGroup not found")
        elif address not in tried:
            tried.add(address)
            _allocate(binder, groups[address], siblings[address])
    for address, group in groups.items():
        status = _status(group, siblings[address])
        if status != status_of(group):
            # The old API has no status subresource.
            new = address[0] == "Coscheduling"
            binder.writes.append(
                Write("status" if new else "update", address[0], group | {"status": status})
            )


def _address(claim: Claim, served: Iterable[str]) -> _Address | None:
    for kind in served:
        if name := claim.labels.get(COSCHEDULING[kind]):
            return kind, claim.namespace, name
    return None


def _rank(claim: Claim) -> tuple[int, str, str, str]:
    created = claim.pod["metadata"]["creationTimestamp"]
    return -claim.pod["spec"].get("priority", 0), created, claim.namespace, claim.name


def _size(group: Json) -> int:
    return int((group.get("spec") or {}).get("minMember", 0))


def _allocate(binder: Binder, group: Json, claims: list[Claim]) -> None:
    pending = [c for c in claims if c.state == "Pending" and c.scheduler == PLUGINS]
    if objection := _prefilter(binder, group, claims):
        for claim in pending:
            binder.hold(claim, objection)
        return
    chosen, refused = binder.reserve(sorted(pending, key=_rank))
    # Unlike Volcano, the plugin doesn't count pods that have ended.
    assigned = sum(bool(claim.node and claim.requests) for claim in claims)
    if assigned + len(chosen) >= _size(group):
        binder.bind(chosen)
    else:
        for claim, _ in chosen:
            binder.room.give_back(claim)
            binder.hold(claim, f"PodGroup {'/'.join(key_of(group))} is short of its minMember")
    for claim, why in refused:
        binder.hold(claim, why)


def _prefilter(binder: Binder, group: Json, claims: list[Claim]) -> str:
    if len(claims) < _size(group):
        return (
            f"cannot find enough sibling pods, current pods number: {len(claims)}, "
            f"minMember of group: {_size(group)}"
        )
    needs = Counter(amounts((group.get("spec") or {}).get("minResources")))
    held = sum((Counter(claim.requests) for claim in claims if claim.node), Counter[str]())
    gap = needs - (binder.room.capacity() + held - binder.room.used())
    return f"resource gap: {', '.join(sorted(gap))}" if gap else ""


def _status(group: Json, claims: list[Claim]) -> Json:
    if phase_of(group) in ("Finished", "Failed"):
        return status_of(group)
    phases = Counter(phase_of(claim.pod) for claim in claims)
    size, good = _size(group), phases["Running"] + phases["Succeeded"]
    if not claims or len(claims) < size:
        phase = "Pending"
    elif phases["Succeeded"] >= max(size, 1):
        phase = "Finished"
    elif phases["Failed"] and good + phases["Failed"] >= size:
        phase = "Failed"
    else:
        phase = "Running" if good >= size else "Scheduling"
    counts = {name.lower(): phases[name] for name in ("Running", "Succeeded", "Failed")}
    return {"phase": phase} | {name: count for name, count in counts.items() if count}
