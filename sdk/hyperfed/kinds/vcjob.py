"""What is particular to a Volcano Job as a child. All but `with_defaults` take a defaulted spec."""

from collections.abc import Iterator, Mapping, Sequence

from hyperfed.jsontypes import Json
from hyperfed.kinds import podsets
from hyperfed.kinds.podsets import PodSet, Ref
from hyperfed.pods import HOSTNAME, PREFERRED

ENDS = {
    "Completed": "Completed",
    "Failed": "Failed",
    "Aborted": "Aborted",
    "Terminated": "Terminated",
}
ENDINGS = ENDS | {"Completing": "Completed", "Aborting": "Aborted", "Terminating": "Terminated"}
"""The end that a phase leads to, for a job that is deleted on the way."""

_MUTABLE = ("minAvailable", "priorityClassName")
_MUTABLE_IN_TASK = ("replicas", "minAvailable")
_FRAMEWORKS = ("tensorflow", "pytorch", "mpi", "ray")


def with_defaults(spec: Json) -> Json:
    """Fill in what Volcano's admission would, since a member may run without it."""
    tasks = [_task_defaults(task, position) for position, task in enumerate(spec["tasks"])]
    filled = spec | {
        "schedulerName": spec.get("schedulerName") or "volcano",
        "queue": spec.get("queue") or "default",
        "maxRetry": spec.get("maxRetry") or 3,
        "minAvailable": spec.get("minAvailable") or sum(task["minAvailable"] for task in tasks),
        "tasks": tasks,
    }
    plugins = spec.get("plugins", {})
    if any(name in plugins for name in _FRAMEWORKS):
        implied: Json = {"svc": [], "ssh": []} if "mpi" in plugins else {"svc": []}
        filled["plugins"] = implied | plugins
    return filled


def _task_defaults(task: Json, position: int) -> Json:
    replicas = task.get("replicas", 0)
    partitions = task.get("partitionPolicy", {})
    minimum = partitions.get("minPartitions", 0) * partitions.get("partitionSize", 0)
    pod = task["template"]["spec"]
    if pod.get("hostNetwork") and not pod.get("dnsPolicy"):
        pod = pod | {"dnsPolicy": "ClusterFirstWithHostNet"}
    return task | {
        "name": task.get("name") or f"default{position}",
        "replicas": replicas,
        "minAvailable": task.get("minAvailable", minimum or replicas),
        "maxRetry": task.get("maxRetry") or 3,
        "template": task["template"] | {"spec": pod},
    }


def pod_specs(spec: Json) -> list[Json]:
    return [task["template"]["spec"] for task in spec["tasks"]]


def pod_sets(namespace: str, name: str, spec: Json) -> tuple[PodSet, ...]:
    given = {
        "volcano.sh/job-name": name,
        "volcano.sh/job-namespace": namespace,
        "volcano.sh/queue-name": spec["queue"],
    }
    pods = [
        (
            task["template"].get("metadata", {}).get("labels", {})
            | given
            | {"volcano.sh/task-spec": task["name"]},
            task["template"]["spec"],
        )
        for task in spec["tasks"]
    ]
    return tuple(
        PodSet(task["name"], task["replicas"], shape)
        for task, shape in zip(spec["tasks"], podsets.shapes(namespace, pods), strict=True)
    )


def gang_sizes(spec: Json) -> list[int]:
    """How many pods of each task make up the job's `minAvailable`, as Volcano counts them."""
    tasks = spec["tasks"]
    sizes = [task["minAvailable"] for task in tasks]
    if spec["minAvailable"] < sum(sizes):
        sizes = [0] * len(tasks)
    missing = spec["minAvailable"] - sum(sizes)
    for position, task in enumerate(tasks):
        extra = min(missing, task["replicas"] - sizes[position])
        sizes[position] += extra
        missing -= extra
    return sizes


def references(namespace: str, spec: Json) -> Iterator[Ref]:
    yield Ref("Namespace", "", namespace)
    yield Ref("Queue", "", spec["queue"])
    if name := spec.get("priorityClassName"):
        yield Ref("PriorityClass", "", name)
    for volume in spec.get("volumes", ()):
        if name := volume.get("volumeClaimName"):
            yield Ref("PersistentVolumeClaim", namespace, name)
    for pod in pod_specs(spec):
        yield from podsets.references(namespace, pod)


def unmodelled(spec: Json) -> Iterator[str]:
    parts = [spec, *(task.get("partitionPolicy", {}) for task in spec["tasks"])]
    if any("networkTopology" in part for part in parts):
        yield "networkTopology"
    if any(task.get("topologyPolicy", "none") != "none" for task in spec["tasks"]):
        yield "topologyPolicy"
    for pod in pod_specs(spec):
        yield from podsets.unmodelled(pod)


def share(spec: Json, divided: int, pods: int, *, with_others: bool) -> Json:
    """One part of a split job: `pods` of task `divided`, all of which must start together."""
    tasks = [
        task | {"replicas": pods} if position == divided else dict(task)
        for position, task in enumerate(spec["tasks"])
        if with_others or position == divided
    ]
    if not with_others:
        # Admission refuses it where the tasks that it names are missing.
        tasks[0].pop("dependsOn", None)
    for task in tasks:
        task["minAvailable"] = task["replicas"]
    # Volcano would wait for ever for a gang that needs the pods behind a dependsOn.
    together = sum(task["replicas"] for task in tasks if not task.get("dependsOn"))
    return spec | {"tasks": tasks, "minAvailable": together}


def _without(part: Json, fields: Sequence[str]) -> Json:
    return {key: value for key, value in part.items() if key not in fields}


def fixed_part(spec: Json) -> Json:
    """The spec less what Volcano lets an update change."""
    tasks = [_without(task, _MUTABLE_IN_TASK) for task in spec["tasks"]]
    return _without(spec, _MUTABLE) | {"tasks": tasks}


def updated(spec: Json, wanted: Json) -> Json:
    """`spec`, with the values of `wanted` wherever an update may change them."""
    by_name = {task["name"]: task for task in wanted["tasks"]}
    tasks = [
        task | {field: by_name.get(task["name"], task)[field] for field in _MUTABLE_IN_TASK}
        for task in spec["tasks"]
    ]
    mutable = {field: wanted[field] for field in _MUTABLE if field in wanted}
    return _without(spec, _MUTABLE) | mutable | {"tasks": tasks}


def mutable_values(spec: Json) -> Iterator[tuple[str, object]]:
    """What an update may change, as JSON pointers and values."""
    yield "/spec/minAvailable", spec["minAvailable"]
    yield "/spec/priorityClassName", spec.get("priorityClassName", "")
    for position, task in enumerate(spec["tasks"]):
        for field in _MUTABLE_IN_TASK:
            yield f"/spec/tasks/{position}/{field}", task[field]


def preferring(spec: Json, hosts: Sequence[Sequence[str]]) -> Json:
    """The spec with each task's pods drawn to the nodes that the hub reserved for them."""
    tasks = list(spec["tasks"])
    for position, names in enumerate(hosts):
        if not names:
            continue
        template = tasks[position]["template"]
        affinity = template["spec"].get("affinity", {})
        nodes = affinity.get("nodeAffinity", {})
        expression = {"key": HOSTNAME, "operator": "In", "values": list(names)}
        term = {"weight": 100, "preference": {"matchExpressions": [expression]}}
        nodes = nodes | {PREFERRED: [*nodes.get(PREFERRED, ()), term]}
        pod = template["spec"] | {"affinity": affinity | {"nodeAffinity": nodes}}
        tasks[position] = tasks[position] | {"template": template | {"spec": pod}}
    return spec | {"tasks": tasks}


def with_variables(spec: Json, variables: Mapping[str, str]) -> Json:
    """They come first in every container, so the user's own can refer to them, or replace them."""

    def extended(container: Json) -> Json:
        own = container.get("env", [])
        names = {variable.get("name") for variable in own}
        added = [{"name": k, "value": v} for k, v in variables.items() if k not in names]
        return container | {"env": added + own}

    tasks = []
    for task in spec["tasks"]:
        pod = task["template"]["spec"]
        lists = [field for field in ("initContainers", "containers") if field in pod]
        pod = pod | {field: list(map(extended, pod[field])) for field in lists}
        tasks.append(task | {"template": task["template"] | {"spec": pod}})
    return spec | {"tasks": tasks}
