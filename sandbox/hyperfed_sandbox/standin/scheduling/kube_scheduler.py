"""Simulates kube-scheduler, which binds pods one by one, its coscheduling plugin, and HAMi's."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from hyperfed.jsontypes import Json
from hyperfed.pods import amounts
from hyperfed.sharing.cards import HAMI
from hyperfed_sandbox.standin.objects import COSCHEDULING, key_of, phase_of, status_of
from hyperfed_sandbox.standin.plan import Write
from hyperfed_sandbox.standin.scheduling.binding import Binder
from hyperfed_sandbox.standin.scheduling.pod_info import PodInfo

DEFAULT = "default-scheduler"
PLUGINS = "scheduler-plugins-scheduler"

_Address = tuple[str, str, str]
"""A PodGroup's kind, namespace and name."""


def schedule_others(
    binder: Binder,
    pods: list[PodInfo],
    cogroups: Mapping[str, Iterable[Json]],
    *,
    real_scheduler: bool,
) -> None:
    """`cogroups` has the PodGroups of each API that is served. With none, no plugin runs."""
    groups = {(kind, *key_of(group)): group for kind in cogroups for group in cogroups[kind]}
    siblings = defaultdict[_Address, list[PodInfo]](list)
    for info in pods:
        if address := _address(info, cogroups):
            siblings[address].append(info)
    up = {DEFAULT: not real_scheduler, PLUGINS: cogroups, HAMI.scheduler: binder.nodes.has_hami}
    waiting = [c for c in pods if c.state == "Pending" and up.get(c.scheduler)]
    tried = set()
    for info in sorted(waiting, key=_rank):
        address = _address(info, cogroups) if info.scheduler == PLUGINS else None
        if address is None:
            binder.allocate_alone(info)
        elif address not in groups:
            binder.mark_unschedulable(info, "PodGroup not found")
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


def _address(info: PodInfo, served: Iterable[str]) -> _Address | None:
    for kind in served:
        if name := info.labels.get(COSCHEDULING[kind]):
            return kind, info.namespace, name
    return None


def _rank(info: PodInfo) -> tuple[int, str, str, str]:
    created = info.pod["metadata"]["creationTimestamp"]
    return -info.pod["spec"].get("priority", 0), created, info.namespace, info.name


def _size(group: Json) -> int:
    return int((group.get("spec") or {}).get("minMember", 0))


def _allocate(binder: Binder, group: Json, pods: list[PodInfo]) -> None:
    pending = [c for c in pods if c.state == "Pending" and c.scheduler == PLUGINS]
    if objection := _prefilter(binder, group, pods):
        for info in pending:
            binder.mark_unschedulable(info, objection)
        return
    chosen, refused = binder.reserve(sorted(pending, key=_rank))
    # Unlike Volcano, the plugin doesn't count pods that have ended.
    assigned = sum(bool(info.node and info.requests) for info in pods)
    if assigned + len(chosen) >= _size(group):
        binder.bind(chosen)
    else:
        for info, _ in chosen:
            binder.nodes.give_back(info)
            binder.mark_unschedulable(
                info, f"PodGroup {'/'.join(key_of(group))} is short of its minMember"
            )
    for info, why in refused:
        binder.mark_unschedulable(info, why)


def _prefilter(binder: Binder, group: Json, pods: list[PodInfo]) -> str:
    if len(pods) < _size(group):
        return (
            f"cannot find enough sibling pods, current pods number: {len(pods)}, "
            f"minMember of group: {_size(group)}"
        )
    needs = Counter(amounts((group.get("spec") or {}).get("minResources")))
    held = sum((Counter(info.requests) for info in pods if info.node), Counter[str]())
    gap = needs - (binder.nodes.capacity() + held - binder.nodes.used())
    return f"resource gap: {', '.join(sorted(gap))}" if gap else ""


def _status(group: Json, pods: list[PodInfo]) -> Json:
    if phase_of(group) in ("Finished", "Failed"):
        return status_of(group)
    phases = Counter(phase_of(info.pod) for info in pods)
    size, good = _size(group), phases["Running"] + phases["Succeeded"]
    if not pods or len(pods) < size:
        phase = "Pending"
    elif phases["Succeeded"] >= max(size, 1):
        phase = "Finished"
    elif phases["Failed"] and good + phases["Failed"] >= size:
        phase = "Failed"
    else:
        phase = "Running" if good >= size else "Scheduling"
    counts = {name.lower(): phases[name] for name in ("Running", "Succeeded", "Failed")}
    return {"phase": phase} | {name: count for name, count in counts.items() if count}
