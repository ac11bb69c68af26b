"""Knows the gang schedulers that members run, and writes a PodGroup for each of them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hyperfed.jsontypes import Json
from hyperfed.quantity import format_quantity

VOLCANO = "scheduling.volcano.sh/v1beta1"
PLUGINS = "scheduling.x-k8s.io/v1alpha1"
LEGACY_PLUGINS = "scheduling.sigs.k8s.io/v1alpha1"
KNOWN = (VOLCANO, PLUGINS, LEGACY_PLUGINS)
USUAL_NAMES = frozenset({"volcano", "scheduler-plugins-scheduler"})
"""The `schedulerName` that each of them has by default."""

_LABELS = {
    PLUGINS: "scheduling.x-k8s.io/pod-group",
    LEGACY_PLUGINS: "pod-group.scheduling.sigs.k8s.io",
}


class GangScheduler(NamedTuple):
    api_version: str
    """The `apiVersion` of its PodGroup."""
    scheduler_name: str

    @property
    def volcano(self) -> bool:
        return self.api_version == VOLCANO

    def membership(self, group: str, part: str) -> tuple[str, Json]:
        """Return the field of a pod's metadata by which it joins a group, and the entries."""
        if not self.volcano:
            return "labels", {_LABELS[self.api_version]: group}
        entries = {"scheduling.k8s.io/group-name": group, "volcano.sh/task-spec": part}
        return "annotations", entries

    def pod_group(self, policy: Json, members: int, requests: Mapping[str, int]) -> Json:
        """Return a PodGroup without metadata. `policy` is a `schedulingPolicy` with a queue."""
        needed = {name: format_quantity(n, name) for name, n in requests.items() if name != "pods"}
        spec = {"minMember": members, "minResources": policy.get("minResources") or needed}
        if self.volcano:
            spec |= {"queue": policy["queue"], "priorityClassName": policy.get("priorityClass")}
        else:
            spec["scheduleTimeoutSeconds"] = policy.get("scheduleTimeoutSeconds")
        given = {field: value for field, value in spec.items() if value}
        return {"apiVersion": self.api_version, "kind": "PodGroup", "spec": given}

    def departures(self, policy: Json, named: list[str]) -> Iterator[str]:
        """Yield what the job asks for and doesn't get. `named` has its pods' scheduler names."""
        for name in named:
            if name != self.scheduler_name:
                yield f"schedulerName {name} gives way to the gang scheduler {self.scheduler_name}"
        if self.volcano and policy.get("scheduleTimeoutSeconds"):
            yield "Volcano has no use for schedulingPolicy.scheduleTimeoutSeconds"
