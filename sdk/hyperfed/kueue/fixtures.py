"""Reduces Kueue's objects to the fixtures that the hub places by.

A fixture leaves out usage and other counts, so it changes only when an admin changes the object.
The field names are those of v1beta2, whichever version the member serves.
"""

from collections.abc import Iterator

import orjson

from hyperfed.jsontypes import Json
from hyperfed.quantity import parse_quantity

GROUP = "kueue.x-k8s.io"
LOCAL_QUEUE = "LocalQueue"
CLUSTER_QUEUE = "ClusterQueue"
COHORT = "Cohort"
FLAVOR = "ResourceFlavor"
PRIORITY_CLASS = "WorkloadPriorityClass"
OBJECTS = (LOCAL_QUEUE, CLUSTER_QUEUE, COHORT, FLAVOR, PRIORITY_CLASS)

INSTALLATION = "KueueInstallation"
"""A fixture that says that the member serves Kueue. Its obstacle is why the agent can't read it."""
UNMANAGED = "KueueUnmanaged"
"""A fixture for jobs that Kueue leaves alone, named for their `apiVersion/kind`.

Without a name it stands for every kind, and without a namespace for every namespace.
"""
KINDS = frozenset({*OBJECTS, INSTALLATION, UNMANAGED})

_FLAVOR_FIELDS = ("nodeLabels", "nodeTaints", "tolerations", "topologyName")
_LIMITS = ("nominalQuota", "borrowingLimit", "lendingLimit")


def content_of(kind: str, obj: Json) -> str:
    """Return the JSON of the fields that decide a placement. Amounts are in thousandths."""
    spec, content = obj.get("spec") or {}, dict[str, object]()
    if kind == FLAVOR:
        content = {field: spec.get(field) for field in _FLAVOR_FIELDS}
    elif kind == LOCAL_QUEUE:
        content = {"clusterQueue": spec.get("clusterQueue"), "inactive": _stopped(obj)}
    elif kind in (CLUSTER_QUEUE, COHORT):
        content = {
            "parent": spec.get("cohortName") or spec.get("cohort") or spec.get("parentName"),
            "resourceGroups": [list(_flavors(g)) for g in spec.get("resourceGroups") or ()],
            "inactive": _stopped(obj) or _inactive(obj),
        }
    given = {field: value for field, value in content.items() if value}
    return orjson.dumps(given, option=orjson.OPT_SORT_KEYS).decode()


def _flavors(group: Json) -> Iterator[Json]:
    for flavor in group.get("flavors") or ():
        resources = {
            item["name"]: {key: parse_quantity(item[key]) for key in _LIMITS if key in item}
            for item in flavor.get("resources") or ()
        }
        yield {"name": flavor["name"], "resources": resources}


def _stopped(obj: Json) -> str:
    if obj["metadata"].get("deletionTimestamp"):
        return "is terminating"
    policy = (obj.get("spec") or {}).get("stopPolicy") or "None"
    return "" if policy == "None" else f"is stopped (stopPolicy {policy})"


def _inactive(obj: Json) -> str:
    for condition in (obj.get("status") or {}).get("conditions") or ():
        if (condition.get("type"), condition.get("status")) == ("Active", "False"):
            return f"is inactive: {condition.get('message') or condition.get('reason')}"
    return ""
