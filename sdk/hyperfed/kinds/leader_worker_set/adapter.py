"""Reads the LeaderWorkerSet."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from hyperfed.jsontypes import Json
from hyperfed.kinds.adapter import KindAdapter
from hyperfed.kinds.components import part_in, pods, root
from hyperfed.kinds.parts import Component, Part, Path, Scale, value_at
from hyperfed.kinds.phases import State, by_condition, running_if, status_of
from hyperfed.topology.constraints import PodIndex

if TYPE_CHECKING:
    from hyperfed.manifests.validation.schema import Schema

_GROUP = "leaderworkerset.sigs.k8s.io/group-index"
_WORKER = "leaderworkerset.sigs.k8s.io/worker-index"


class LeaderWorkerSetAdapter(KindAdapter):
    operator = "LeaderWorkerSet"
    autoscalable = True

    def schema(self) -> "Schema":
        from hyperfed.kinds.leader_worker_set.validation import SCHEMA

        return SCHEMA

    def components(self, obj: Json) -> Component:
        at = ("spec", "leaderWorkerTemplate")
        group, groups = value_at(obj, at), Scale.of(obj["spec"].get("replicas"))
        workers, parts = group.get("size") or 1, []
        # Without a template of its own, a leader is one more pod like the workers.
        if group.get("leaderTemplate"):
            workers -= 1
            leader = part_in(obj, "leader", groups, *at, "leaderTemplate")
            parts.append(leader._replace(pod_index=PodIndex(((_GROUP, 1),)), replica_size=1))
        worker = part_in(obj, "worker", groups.times(Scale.of(workers)), *at, "workerTemplate")
        index = PodIndex(((_GROUP, workers), (_WORKER, 1)), first=len(parts))
        parts.append(worker._replace(pod_index=index, replica_size=workers))
        return root(obj, [Component("group", children=tuple(map(pods, parts)), scale=groups)])

    def state(self, obj: Json) -> State:
        status = status_of(obj)
        return by_condition(status, Available="Running") or running_if(status.get("readyReplicas"))

    def is_service(self, obj: Json) -> bool:
        return True

    def pod_labels(self, name: str, part: Part) -> dict[str, str]:
        return {"leaderworkerset.sigs.k8s.io/name": name}

    def resizable_fields(self, spec: Json) -> Iterable[Path]:
        return [("replicas",)]

    def grows(self, spec: Json, part: Part) -> bool:
        # Any HorizontalPodAutoscaler can resize it through its scale subresource.
        return True

    def final_states(self, spec: Json) -> tuple[str, ...]:
        return ()

    def deferred(self, spec: Json, part: Part) -> bool:
        return spec.get("startupPolicy") == "LeaderReady" and part.name == "worker"

    def minimum(self, spec: Json, part: Part) -> int:
        # One complete group can serve.
        groups: int = spec.get("replicas") or 1
        return part.pods // groups
