"""Defaults and validates VCJobs as Volcano's webhooks do: queue, sizes, policies and updates."""

import copy
import graphlib
import re
from collections.abc import Iterator, Mapping

from hyperfed.jsontypes import Json
from hyperfed.pods import amounts
from hyperfed.quantity import UNIT
from hyperfed_sandbox.standin.volcano import plugins
from hyperfed_sandbox.standin.volcano.queues import ROOT, children_of, state_of

_IMPLIED = {"tensorflow": ["svc"], "pytorch": ["svc"], "ray": ["svc"], "mpi": ["svc", "ssh"]}
_MAX_NAME = 63
_EVENTS = {
    *("*", "PodFailed", "PodEvicted", "PodPending"),
    *("Unknown", "TaskCompleted", "TaskFailed", "JobUpdated"),
}
_ACTIONS = {
    *("AbortJob", "TerminateJob", "CompleteJob", "ResumeJob"),
    *("RestartJob", "RestartTask", "RestartPod", "RestartPartition"),
}


def with_defaults(spec: Json) -> Json:
    """Volcano applies these to a new job only, so an update that omits them changes the job."""
    spec = copy.deepcopy(spec)
    for position, task in enumerate(spec.get("tasks") or ()):
        partitions = task.get("partitionPolicy") or {}
        floor = partitions.get("minPartitions", 0) * partitions.get("partitionSize", 0)
        task["name"] = task.get("name") or f"default{position}"
        task["maxRetry"] = task.get("maxRetry") or 3
        task.setdefault("minAvailable", floor or task.get("replicas", 0))
        template = task.setdefault("template", {})
        template.setdefault("metadata", {})
        if template.get("spec", {}).get("hostNetwork"):
            template["spec"].setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    for name in list(spec.get("plugins") or ()):
        for implied in _IMPLIED.get(name, ()):
            spec["plugins"].setdefault(implied, [])
    size = sum(task["minAvailable"] for task in spec.get("tasks") or ())
    defaults = {"schedulerName": "volcano", "queue": "default", "maxRetry": 3, "minAvailable": size}
    return spec | {name: spec.get(name) or value for name, value in defaults.items()}


def check_new(job: Json, queues: Mapping[str, Json]) -> list[str]:
    spec = job.get("spec") or {}
    tasks = spec.get("tasks") or []
    faults = _check_counts(spec)
    names = [task["name"] for task in tasks]
    if not tasks:
        faults.append("a job needs a task")
    if len(set(names)) < len(names):
        faults.append("two tasks have the same name")
    for position, name in enumerate(names):
        pod = f"{job['metadata'].get('name', '')}-{name}-{position}"
        if len(pod) > _MAX_NAME:
            faults.append(f"the pod name {pod} has more than {_MAX_NAME} characters")
    unknown = sorted(set(spec.get("plugins") or ()) - set(plugins.KNOWN))
    faults += [f"unable to find job plugin: {name}" for name in unknown]
    if "mpi" in (spec.get("plugins") or ()) and (master := _mpi_master(spec)) not in names:
        faults.append(f"the mpi plugin's master task {master} is not found")
    for holder in (spec, *tasks):
        faults += _check_policies(holder.get("policies") or [])
    faults += _check_volumes(spec.get("volumes") or [])
    faults += _check_order(tasks)
    for task in tasks:
        faults += _check_cpus(task)
    queue = spec["queue"]
    faults += check_queue_is_open(queue, queues, "job")
    if queue == ROOT or children_of(queue, queues):
        faults.append(f"jobs go only to a leaf queue, which {queue} is not")
    return faults


def check_queue_is_open(name: str, queues: Mapping[str, Json], what: str) -> list[str]:
    if name not in queues:
        return [f'unable to find {what} queue: queue.scheduling.volcano.sh "{name}" not found']
    state = state_of(queues[name]) or "without a state"
    fault = f"{what}s go only to a queue that is Open, and {name} is {state}"
    return [] if state == "Open" else [fault]


def check_topology(holder: Json) -> list[str]:
    topology = holder.get("networkTopology") or {}
    both = "highestTierAllowed" in topology and topology.get("highestTierName")
    return ["networkTopology has both highestTierAllowed and highestTierName"] if both else []


def _mpi_master(spec: Json) -> str:
    named = re.findall(r"--?master[= ](\S+)", " ".join(spec["plugins"]["mpi"] or ()))
    return named[-1] if named else "master"


def _check_policies(policies: list[Json]) -> Iterator[str]:
    seen: list[str | int] = []
    for policy in policies:
        events = {policy.get("event"), *(policy.get("events") or ())} - {None, ""}
        code = policy.get("exitCode")
        if bool(events) == (code is not None):
            yield "a policy needs either events or an exitCode"
        if code == 0:
            yield "a policy's exitCode can't be 0"
        yield from (f"{event} is not an event for a policy" for event in events - _EVENTS)
        if events and policy.get("action") not in _ACTIONS:
            yield f"{policy.get('action')} is not an action for a policy"
        seen += [*map(str, events), *([code] if code else ())]
    if len(set(seen)) < len(seen):
        yield "two policies have the same event or exitCode"
    if "*" in seen and len({item for item in seen if isinstance(item, str)}) > 1:
        yield "the event * leaves room for no other"


def _check_volumes(volumes: list[Json]) -> Iterator[str]:
    paths = [volume.get("mountPath") for volume in volumes]
    if not all(paths) or len(set(paths)) < len(paths):
        yield "each volume needs a mountPath of its own"
    if any(("volumeClaim" in v) == bool(v.get("volumeClaimName")) for v in volumes):
        yield "a volume needs either a volumeClaim or a volumeClaimName"


def _check_order(tasks: list[Json]) -> Iterator[str]:
    graph = {task["name"]: (task.get("dependsOn") or {}).get("name") or () for task in tasks}
    try:
        if unknown := set(graphlib.TopologicalSorter(graph).static_order()) - graph.keys():
            yield f"dependsOn names no task: {', '.join(sorted(unknown))}"
    except graphlib.CycleError:
        yield "the tasks' dependsOn form a cycle"


def _check_cpus(task: Json) -> Iterator[str]:
    if task.get("topologyPolicy") in (None, "", "none"):
        return
    pod = task["template"].get("spec") or {}
    for container in (*(pod.get("containers") or ()), *(pod.get("initContainers") or ())):
        resources = container.get("resources") or {}
        cpus = amounts(resources.get("requests") or resources.get("limits")).get("cpu", 0)
        if not cpus or cpus % UNIT:
            yield f"topologyPolicy needs whole CPUs in {container.get('name')} of {task['name']}"


def check_update(old: Json, new: Json) -> list[str]:
    if _frozen(old["spec"]) != _frozen(new.get("spec") or {}):
        return [
            "job updates may not change fields other than "
            "minAvailable, priorityClassName and the tasks' replicas and minAvailable"
        ]
    return _check_counts(new["spec"])


def _check_counts(spec: Json) -> list[str]:
    tasks = spec.get("tasks") or ()
    faults = [
        f"minAvailable must be between 0 and replicas in task {task.get('name')}"
        for task in tasks
        if not 0 <= task.get("minAvailable", 0) <= task.get("replicas", 0)
    ]
    if not 0 <= spec.get("minAvailable", 0) <= sum(task.get("replicas", 0) for task in tasks):
        faults.append("the job's minAvailable must be between 0 and its total replicas")
    for task in tasks:
        faults += _check_partitions(task)
    return faults + check_topology(spec)


def _check_partitions(task: Json) -> Iterator[str]:
    if (policy := task.get("partitionPolicy")) is None:
        return
    size, name = policy.get("partitionSize", 0), task.get("name")
    if not 0 < task.get("replicas", 0) == policy.get("totalPartitions", 0) * size:
        yield f"replicas must be totalPartitions times partitionSize in task {name}"
    elif (floor := policy.get("minPartitions", 0) * size) not in (
        0,
        task.get("minAvailable", floor),
    ):
        yield f"minAvailable must be minPartitions times partitionSize in task {name}"
    yield from check_topology(policy)


def _frozen(spec: Json) -> object:
    tasks = [task | {"replicas": None, "minAvailable": None} for task in spec.get("tasks") or ()]
    # Volcano's controller names the claims that it makes.
    volumes = [
        volume | {"volumeClaimName": None} if "volumeClaim" in volume else volume
        for volume in spec.get("volumes") or ()
    ]
    free = {"minAvailable": None, "priorityClassName": None}
    return _significant(spec | free | {"tasks": tasks, "volumes": volumes})


def _significant(value: object) -> object:
    """Without what is null or an empty object, which Volcano can't tell from what is absent."""
    if isinstance(value, list):
        return [_significant(item) for item in value]
    if isinstance(value, dict):
        fields = ((name, _significant(item)) for name, item in value.items())
        return {name: item for name, item in fields if item not in (None, {})}
    return value
