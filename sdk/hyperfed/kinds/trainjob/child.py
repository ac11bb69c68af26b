"""Reads a TrainJob's pods from its JobSet, and sends what the hub adds to them as a patch."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed.kinds import podsets
from hyperfed.kinds.child import Quorum
from hyperfed.kinds.generic import GenericJob
from hyperfed.kinds.parts import Part, Path, value_at
from hyperfed.kinds.paths import edited, with_value, without
from hyperfed.kinds.podgroup_job import PodGroupJob
from hyperfed.kinds.podgroups import PLUGINS, VOLCANO, GangScheduler
from hyperfed.kinds.podsets import PodSet, Ref
from hyperfed.kinds.trainjob import patches
from hyperfed.kinds.trainjob.resolving import JOBSET_AT, RESOLVED, jobset_of
from hyperfed.kinds.trainjob.runtimes import (
    CONTAINERS,
    INITIALIZERS,
    LATEST,
    POD_AT,
    Release,
    runtime_ref,
)
from hyperfed.kueue.children import submission_of
from hyperfed.pods import REQUIRED, pod_requests
from hyperfed.topology.constraints import from_volcano

_QUEUE = ("annotations", "scheduling.volcano.sh/queue-name")
_GROUP_APIS = {"volcano": VOLCANO, "coscheduling": PLUGINS}
_TIMEOUT = ("coscheduling", "scheduleTimeoutSeconds")
_TOPOLOGY = ("volcano", "networkTopology")
_PLACING = ("nodeSelector", "affinity", "tolerations", "schedulingGates")
_PROCESSES = ("trainer", "numProcPerNode")


class TrainJobChild(PodGroupJob):
    """Until it is `resolved` for a cluster, its pods are only what the TrainJob itself implies."""

    needs_scheduler = False

    def __init__(self, manifest: Json) -> None:
        super().__init__(manifest)
        self.provisional = RESOLVED not in manifest
        self.release = LATEST if self.provisional else Release(manifest[RESOLVED]["release"])
        self.runtime_ref = runtime_ref(manifest)
        self.runtime: Json | None = value_at(manifest, (RESOLVED, "runtime"))
        self._jobset = GenericJob(value_at(manifest, JOBSET_AT) or jobset_of(manifest, None))

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        def within(path: Path | None) -> Path | None:
            return None if self.provisional or path is None else (*JOBSET_AT, *path)

        return tuple(
            part._replace(spec_at=within(part.spec_at), metadata_at=within(part.metadata_at))
            for part in self._jobset.parts
        )

    def pod_sets(self, name: str) -> tuple[PodSet, ...]:
        together = from_volcano(self._group_policy.get("volcano") or {}, "job")
        return tuple(
            s._replace(shape=s.shape._replace(topology=(*together, *s.shape.topology)))
            for s in super().pod_sets(name)
        )

    def quorum(self) -> Quorum:
        return self._jobset.quorum()

    def references(self) -> Iterator[Ref]:
        yield from super().references()
        yield self.runtime_ref

    def unmodelled(self) -> Iterator[str]:
        return self._jobset.unmodelled()

    def fixed_part(self) -> Json:
        return without(super().fixed_part(), (RESOLVED,))

    # Its gang

    @property
    def _group_policy(self) -> Json:
        return value_at(self.runtime, ("podGroupPolicy",)) or {}

    @property
    def group_api(self) -> str:
        """The `apiVersion` of the PodGroup that the runtime asks for, if it asks for one."""
        return next((api for key, api in _GROUP_APIS.items() if key in self._group_policy), "")

    @property
    def scheduling_policy(self) -> Json:
        classes = (pod.get("priorityClassName") for pod in reversed(self.pod_specs()))
        return {
            "queue": value_at(self.metadata, _QUEUE) or value_at(self._jobset.metadata, _QUEUE),
            "priorityClass": next(filter(None, classes), None),
            "scheduleTimeoutSeconds": value_at(self._group_policy, _TIMEOUT),
        }

    @cached_property
    def _gang(self) -> list[Part]:
        """The parts that can start together. A gang that waited for later ones would never start.

        Under a `podGroupPolicy` every pod joins the group, so they are the parts that come first.
        Otherwise they are those with the most pods.
        """
        spec = self._jobset.spec
        in_order = value_at(spec, ("startupPolicy", "startupPolicyOrder")) == "InOrder"
        stages: dict[object, list[Part]] = {}
        for part, job in zip(self.parts, spec["replicatedJobs"], strict=True):
            awaited = frozenset((on["name"], on["status"]) for on in job.get("dependsOn") or ())
            stages.setdefault(part.name if in_order else awaited, []).append(part)
        if self.group_api:
            return next(iter(stages.values()))
        return max(stages.values(), key=_size)

    def joins_group(self, part: Part) -> bool:
        # Under a policy, Trainer marks the pods itself.
        return not self.group_api and part in self._gang

    def group_sizes(self) -> list[int]:
        return [part.pods if part in self._gang else 0 for part in self.parts]

    @property
    def _gang_schedulers(self) -> set[str]:
        specs = (part.template["spec"] for part in self._gang)
        return {spec.get("schedulerName") or "default-scheduler" for spec in specs}

    def choose(self, offered: Sequence[GangScheduler]) -> GangScheduler | None:
        """No patch can set `schedulerName`, so only one that the runtime names will do."""
        if self.group_api:
            return super().choose([s for s in offered if s.api_version == self.group_api])
        if self.provisional or self.release < Release.V2_1:
            return None
        return super().choose([s for s in offered if {s.scheduler_name} == self._gang_schedulers])

    def asks_for(self, scheduler: GangScheduler) -> bool:
        return bool(self.group_api) or super().asks_for(scheduler)

    def pod_group(self) -> Json | None:
        group, topology = super().pod_group(), value_at(self._group_policy, _TOPOLOGY)
        return (
            with_value(group, ("spec", "networkTopology"), topology)
            if group and topology
            else group
        )

    def departures(self) -> Iterator[str]:
        runtime = f"{self.runtime_ref.kind} {self.runtime_ref.name}"
        if self.runtime is None:
            yield (
                f"the {runtime} is unknown, so this counts only what the TrainJob itself says; "
                "give the runtime's file too"
            )
            return
        scheduler, pods = self.scheduler, sum(part.pods for part in self._gang)
        queued = submission_of(self.metadata) and not self._named_schedulers
        as_gang = scheduler and {scheduler.scheduler_name} == self._gang_schedulers
        if pods > 1 and not (as_gang or queued):
            why = f"the {runtime} doesn't give them that cluster's gang scheduler as schedulerName"
            if not scheduler and self.release < Release.V2_1:
                why = f"{self.release} makes a gang only by a runtime's podGroupPolicy"
            yield f"its pods are scheduled one by one, since {why}"
        if self.group_api and any(p.pods > 1 and p not in self._gang for p in self.parts):
            first = ", ".join(part.name for part in self._gang)
            yield f"the podGroupPolicy makes a gang only of the jobs that start first: {first}"
        if (name := self.scheduling_policy["priorityClass"]) and not self._has_priority_label:
            yield (
                f"the runtime's priority class {name} doesn't count on the hub; "
                "label the TrainJob with kueue.x-k8s.io/priority-class"
            )
        for name, _ in self._jobset.adapter.claim_templates(self._jobset.spec):
            yield (
                f"the claim {name} is deleted with each attempt; "
                f"to keep it, give it whenDeleted: Retain in the {runtime}"
            )
        if self.release < Release.V2_1:
            yield f"{self.release} can't patch affinity, so no nodes are preferred or avoided"

    @property
    def _has_priority_label(self) -> bool:
        return "kueue.x-k8s.io/priority-class" in (self.metadata.get("labels") or {})

    # What the member gets

    def launched(
        self, name: str, owner: str, hosts: Sequence[Sequence[str]], variables: Mapping[str, str]
    ) -> Json:
        result = super().launched(name, owner, hosts, variables)
        before = jobset_of(self.manifest, self.runtime, self.release)["spec"]["replicatedJobs"]
        after = value_at(result, (*JOBSET_AT, "spec", "replicatedJobs")) or before
        added = {}
        for old, new in zip(before, after, strict=True):
            patch = _difference(value_at(old, POD_AT), value_at(new, POD_AT))
            patch = patch if self.release >= Release.V2_1 else _without_metadata(patch, owner)
            added[old["name"]] = patches.of_pods(patch)
        spec = patches.written(_with_variables(result["spec"], variables), self.release, added)
        if self.release >= Release.V2_2 and value_at(spec, _PROCESSES) == "auto":
            spec = without(spec, _PROCESSES)  # That is still the default.
        return without(result, (RESOLVED,)) | {"spec": spec}


def _size(parts: list[Part]) -> tuple[int, int]:
    """Sort by pods, and then by kinds of resource, which puts the pods with GPUs last."""
    asked = {name for part in parts for name in pod_requests(part.template["spec"])}
    return sum(part.pods for part in parts), len(asked)


def _difference(old: Json, new: Json) -> Json:
    """Return the patch that makes the hub's changes to a pod template."""
    metadata = {}
    for field in patches.METADATA:
        had, has = (value_at(each, ("metadata", field)) or {} for each in (old, new))
        if entries := {key: value for key, value in has.items() if had.get(key) != value}:
            metadata[field] = entries
    old, new = old["spec"], new["spec"]
    spec = {field: new[field] for field in _PLACING if new.get(field) != old.get(field)}
    for field in ("initContainers", "containers"):
        # Trainer refuses a patch to the variables of the containers that the spec fills in.
        if others := [
            {"name": after["name"], "env": added}
            for before, after in zip(old.get(field, ()), new.get(field, ()), strict=True)
            if after["name"] not in CONTAINERS.values()
            and (added := [v for v in after.get("env", ()) if v not in before.get("env", ())])
        ]:
            spec[field] = others
    return {"metadata": metadata, "spec": spec}


def _without_metadata(patch: Json, owner: str) -> Json:
    """Return the nearest that v2.0 can do, which patches neither metadata nor affinity."""
    spec = {field: value for field, value in patch["spec"].items() if field != "affinity"}
    required = ("spec", "affinity", "nodeAffinity", REQUIRED, "nodeSelectorTerms")
    terms = [
        {
            (each["key"], each["values"][0])
            for each in term.get("matchExpressions", ())
            if each["operator"] == "In" and len(each["values"]) == 1
        }
        for term in value_at(patch, required) or ()
    ]
    if common := terms and set.intersection(*terms):
        spec["nodeSelector"] = spec.get("nodeSelector", {}) | dict(sorted(common))
    return {"spec": spec | {"volumes": [{"name": marks.OWNER_VOLUME + owner, "emptyDir": {}}]}}


def _with_variables(spec: Json, variables: Mapping[str, str]) -> Json:
    given = spec.get("initializer") or {}
    for path in (
        ("trainer",),
        *(("initializer", field) for field in INITIALIZERS if field in given),
    ):
        spec = edited(spec, path, lambda holder: podsets.container_with(holder or {}, variables))
    return spec
