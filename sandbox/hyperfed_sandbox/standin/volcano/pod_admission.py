"""Defaults and validates PodGroups and pods as Volcano's webhooks do."""

import re
from collections.abc import Mapping

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import annotations
from hyperfed_sandbox.standin.volcano.admission import check_queue_is_open, check_topology
from hyperfed_sandbox.standin.volcano.queues import queue_of

BUDGETS = ("volcano.sh/jdb-min-available", "volcano.sh/jdb-max-unavailable")
"""Annotations of a pod. Volcano checks nothing else about one."""

_QUEUE = "scheduling.volcano.sh/queue-name"
_COUNT_OR_PERCENTAGE = re.compile(r"\+?0*([1-9]\d*|[1-9]\d?%)")


def group_defaults(group: Json, namespace: Json | None) -> Json:
    """The spec. A namespace may name the queue for the PodGroups that would go to `default`."""
    queue = queue_of(group)
    if queue == "default" and namespace:
        queue = annotations(namespace).get(_QUEUE, queue)
    return (group.get("spec") or {}) | {"queue": queue}


def check_group(group: Json, queues: Mapping[str, Json]) -> list[str]:
    spec = group.get("spec") or {}
    faults = check_queue_is_open(queue_of(group), queues, "PodGroup")
    for part in (spec, *(spec.get("subGroupPolicy") or ())):
        faults += check_topology(part)
    return faults


def check_pod(pod: Json) -> list[str]:
    given = {key: value for key, value in annotations(pod).items() if key in BUDGETS}
    if pod["spec"].get("schedulerName") != "volcano":
        return []
    faults = [
        f"{key} must be a positive number, or a percentage from 1% to 99%"
        for key, value in given.items()
        if not _COUNT_OR_PERCENTAGE.fullmatch(value)
    ]
    return faults + ([f"only one of {' and '.join(BUDGETS)} may be set"] if len(given) > 1 else [])
