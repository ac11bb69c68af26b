"""The part of Volcano's admission that a hub can run into: defaults, queues and frozen fields."""

import copy
from collections.abc import Mapping

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin import plugins
from hyperfed_sandbox.standin.queues import state_of

_IMPLIED = {"tensorflow": ["svc"], "pytorch": ["svc"], "ray": ["svc"], "mpi": ["svc", "ssh"]}
_MAX_NAME = 63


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
    queue = spec["queue"]
    if queue not in queues:
        missing = f'queue.scheduling.volcano.sh "{queue}" not found'
        faults.append(f"unable to find job queue: {missing}")
    elif (state := state_of(queues[queue])) != "Open":
        faults.append(f"jobs go only to a queue that is Open, and {queue} is {state}")
    return faults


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
    return faults


def _frozen(spec: Json) -> object:
    tasks = [task | {"replicas": None, "minAvailable": None} for task in spec.get("tasks") or ()]
    return _significant(spec | {"tasks": tasks, "minAvailable": None, "priorityClassName": None})


def _significant(value: object) -> object:
    """Without what is null or an empty object, which Volcano can't tell from what is absent."""
    if isinstance(value, list):
        return [_significant(item) for item in value]
    if isinstance(value, dict):
        fields = ((name, _significant(item)) for name, item in value.items())
        return {name: item for name, item in fields if item not in (None, {})}
    return value
