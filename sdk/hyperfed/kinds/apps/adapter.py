"""Reads Kubernetes' Deployment and StatefulSet."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from hyperfed import features
from hyperfed.jsontypes import Json
from hyperfed.kinds.adapter import KindAdapter, StatusCounts
from hyperfed.kinds.apps.child import RollingJob
from hyperfed.kinds.child import ChildJob
from hyperfed.kinds.components import part_in, root
from hyperfed.kinds.parts import Component, Part, Path, Scale, value_at
from hyperfed.kinds.paths import without
from hyperfed.kinds.phases import State, running_if, status_of

if TYPE_CHECKING:
    from hyperfed.manifests.validation.schema import Schema


class _AppsAdapter(KindAdapter):
    operator = "Kubernetes' apps API"
    agent_feature = features.APPS
    autoscalable = True
    rolls_out = True

    def components(self, obj: Json) -> Component:
        # One pod can serve, and the others may come one by one.
        pods = Scale.of(obj["spec"].get("replicas")).now
        scale = Scale(pods, min(pods, 1), pods)
        return root(obj, part=part_in(obj, "main", scale, "spec", "template"))

    def state(self, obj: Json) -> State:
        return running_if(status_of(obj).get("readyReplicas") or obj["spec"].get("replicas") == 0)

    def status_counts(self, spec: Json) -> list[StatusCounts]:
        return [StatusCounts((), None, {"replicas": ("running", "pending")})]

    def child(self, manifest: Json) -> ChildJob:
        return RollingJob(manifest)

    def for_member(self, obj: Json) -> Json:
        # Only a count that is there can be edited in place.
        return super().for_member(obj) | {"spec": {"replicas": 1} | obj["spec"]}

    def is_service(self, obj: Json) -> bool:
        return True

    def resizable_fields(self, spec: Json) -> Iterable[Path]:
        return [("replicas",)]

    def grows(self, spec: Json, part: Part) -> bool:
        # A rollout may add pods, and so may any HorizontalPodAutoscaler.
        return True

    def final_states(self, spec: Json) -> tuple[str, ...]:
        return ()


class DeploymentAdapter(_AppsAdapter):
    def schema(self) -> "Schema":
        from hyperfed.kinds.apps.validation import DEPLOYMENT_SCHEMA

        return DEPLOYMENT_SCHEMA


class StatefulSetAdapter(_AppsAdapter):
    def schema(self) -> "Schema":
        from hyperfed.kinds.apps.validation import STATEFUL_SET_SCHEMA

        return STATEFUL_SET_SCHEMA

    def for_member(self, obj: Json) -> Json:
        # The hub also deletes the member's object to preempt or to restart it.
        path = ("spec", "persistentVolumeClaimRetentionPolicy", "whenDeleted")
        return without(super().for_member(obj), path)

    def retained_claims(self, obj: Json, job: str) -> Iterable[str]:
        """The first pod's stand for all, since they are created first and removed last."""
        first = value_at(obj, ("spec", "ordinals", "start")) or 0
        claims = obj["spec"].get("volumeClaimTemplates", ())
        return [f"{claim['metadata']['name']}-{job}-{first}" for claim in claims]
