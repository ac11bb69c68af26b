"""Reads and edits a Volcano Job as a child.

The functions take a spec that `with_defaults` has filled in.
"""

from collections.abc import Iterator, Mapping, Sequence

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed.kinds import podsets
from hyperfed.kinds.child import ChildJob, PodSetMinimum, Quorum
from hyperfed.kinds.paths import with_entries, with_value
from hyperfed.kinds.podsets import PodSet, Ref
from hyperfed.topology import constraints
from hyperfed.topology.constraints import Constraints, PodIndex, PodTemplate

_MUTABLE = ("minAvailable", "priorityClassName")
_MUTABLE_IN_TASK = ("replicas", "minAvailable")
_TASK_INDEX = PodIndex((("volcano.sh/task-index", 1),))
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


def pod_labels(namespace: str, name: str, spec: Json) -> list[dict[str, str]]:
    given = {
        "volcano.sh/job-name": name,
        "volcano.sh/job-namespace": namespace,
        "volcano.sh/queue-name": spec["queue"],
    }
    return [
        task["template"].get("metadata", {}).get("labels", {})
        | given
        | {"volcano.sh/task-spec": task["name"]}
        for task in spec["tasks"]
    ]


def pod_sets(namespace: str, name: str, spec: Json) -> tuple[PodSet, ...]:
    pods = list(zip(pod_labels(namespace, name, spec), pod_specs(spec), strict=True))
    shapes = podsets.shapes(namespace, pods)
    if has_topology(spec):
        found = _topology(spec, [labels for labels, _ in pods])
        shapes = [shape._replace(topology=own) for shape, own in zip(shapes, found, strict=True)]
    return tuple(
        PodSet(task["name"], task["replicas"], shape)
        for task, shape in zip(spec["tasks"], shapes, strict=True)
    )


def _pod_annotations(task: Json) -> Mapping[str, str]:
    return task["template"].get("metadata", {}).get("annotations") or {}


def has_topology(spec: Json) -> bool:
    """Whether it may have a topology constraint. This needs no defaults."""
    return "networkTopology" in spec or any(
        "partitionPolicy" in task
        or constraints.may_have_constraints(_pod_annotations(task), task["template"]["spec"])
        for task in spec["tasks"]
    )


def _topology(spec: Json, labels: Sequence[Mapping[str, str]]) -> Iterator[Constraints]:
    templates = [
        PodTemplate(
            task["name"], own, _pod_annotations(task), task["template"]["spec"], _TASK_INDEX
        )
        for task, own in zip(spec["tasks"], labels, strict=True)
    ]
    of_job = constraints.from_volcano(spec, "job")
    for task, own in zip(spec["tasks"], constraints.from_pods(templates), strict=True):
        policy = task.get("partitionPolicy", {})
        size = policy.get("partitionSize", 0)
        index = PodIndex((("volcano.sh/partition-id", size),))
        yield of_job + own + constraints.from_volcano(policy, f"task/{task['name']}", size, index)


def gang_sizes(spec: Json) -> list[int]:
    """Return how many pods of each task make up `minAvailable`, as Volcano counts them."""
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


def final_states(spec: Json) -> tuple[str, ...]:
    """Volcano leaves an ended pod as it is, unless a policy restarts it."""
    actions = {p["action"] for owner in (spec, *spec["tasks"]) for p in owner.get("policies", ())}
    if actions & {"RestartJob", "RestartTask", "RestartPartition"}:
        return ()
    return ("succeeded",) if "RestartPod" in actions else ("succeeded", "failed")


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
    if any(task.get("topologyPolicy", "none") != "none" for task in spec["tasks"]):
        yield "topologyPolicy"
    for pod in pod_specs(spec):
        yield from podsets.unmodelled(pod)


def share(spec: Json, divided: int, pods: int, *, with_others: bool) -> Json:
    """Return one part of a split job: `pods` of task `divided`, which all start together."""
    tasks = [
        _resized(task, pods) if position == divided else dict(task)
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


def _resized(task: Json, pods: int) -> Json:
    if not (policy := task.get("partitionPolicy")):
        return task | {"replicas": pods}
    total = {"totalPartitions": pods // policy["partitionSize"]}
    return task | {"replicas": pods, "partitionPolicy": _without(policy, ["minPartitions"]) | total}


def _without(part: Json, fields: Sequence[str]) -> Json:
    return {key: value for key, value in part.items() if key not in fields}


def fixed_part(spec: Json) -> Json:
    """Return the spec without the fields that Volcano lets an update change."""
    tasks = [_without(task, _MUTABLE_IN_TASK) for task in spec["tasks"]]
    return _without(spec, _MUTABLE) | {"tasks": tasks}


def updated(spec: Json, wanted: Json) -> Json:
    """Return `spec` with the values of `wanted`, wherever an update may change them."""
    by_name = {task["name"]: task for task in wanted["tasks"]}
    tasks = [
        task | {field: by_name.get(task["name"], task)[field] for field in _MUTABLE_IN_TASK}
        for task in spec["tasks"]
    ]
    mutable = {field: wanted[field] for field in _MUTABLE if field in wanted}
    return _without(spec, _MUTABLE) | mutable | {"tasks": tasks}


def mutable_values(spec: Json) -> Iterator[tuple[str, object]]:
    """Yield what an update may change, as JSON pointers and values."""
    yield "/spec/minAvailable", spec["minAvailable"]
    # Volcano's CRD takes no empty name, and the member's admission may have chosen a class.
    if name := spec.get("priorityClassName"):
        yield "/spec/priorityClassName", name
    for position, task in enumerate(spec["tasks"]):
        for field in _MUTABLE_IN_TASK:
            yield f"/spec/tasks/{position}/{field}", task[field]


def _with_pods(spec: Json, pods: Sequence[Json]) -> Json:
    for position, pod in enumerate(pods):
        spec = with_value(spec, ("tasks", position, "template", "spec"), pod)
    return spec


def preferring(spec: Json, hosts: Sequence[Sequence[str]]) -> Json:
    """Return the spec with each task's pods preferring the nodes that the hub reserved."""
    return _with_pods(spec, list(map(podsets.preferring, pod_specs(spec), hosts)))


def with_variables(spec: Json, variables: Mapping[str, str]) -> Json:
    return _with_pods(spec, [podsets.with_variables(pod, variables) for pod in pod_specs(spec)])


class VolcanoJob(ChildJob):
    """Offers the functions above as a `ChildJob`."""

    editable = "replica counts and priority"

    def __init__(self, manifest: Json) -> None:
        self.manifest, self.spec = manifest, manifest["spec"]
        self.namespace: str = manifest["metadata"]["namespace"]

    @property
    def queue(self) -> str:
        return str(self.spec["queue"])

    @property
    def priority_class(self) -> str:
        return str(self.spec.get("priorityClassName", ""))

    @property
    def divisible(self) -> bool:
        """As in Karmada, only a job with one task can be, and only if no field counts its pods."""
        tasks = self.spec["tasks"]
        counted = "minSuccess" in self.spec or "partitionPolicy" in tasks[0]
        return len(tasks) == 1 and tasks[0]["replicas"] > 0 and not counted

    def pod_specs(self) -> list[Json]:
        return pod_specs(self.spec)

    def pod_templates(self) -> Iterator[tuple[str, object, Json]]:
        for task in self.spec["tasks"]:
            yield task["name"], task["template"].get("metadata"), task["template"]["spec"]

    def pod_count(self) -> int:
        return sum(task["replicas"] for task in self.spec["tasks"])

    def pod_labels(self, name: str) -> list[dict[str, str]]:
        return pod_labels(self.namespace, name, self.spec)

    def pod_sets(self, name: str) -> tuple[PodSet, ...]:
        return pod_sets(self.namespace, name, self.spec)

    def gang_sizes(self) -> list[int]:
        return gang_sizes(self.spec)

    def quorum(self) -> Quorum:
        final = final_states(self.spec)
        pod_sets = tuple(
            PodSetMinimum(
                task["name"],
                task["replicas"],
                task["minAvailable"],
                bool(task.get("dependsOn")),
                final=final,
            )
            for task in self.spec["tasks"]
        )
        return Quorum(pod_sets, self.spec["minAvailable"])

    def successors(self) -> tuple[int, ...]:
        return ()

    def references(self) -> Iterator[Ref]:
        return references(self.namespace, self.spec)

    def unmodelled(self) -> Iterator[str]:
        return unmodelled(self.spec)

    def fixed_part(self) -> Json:
        return fixed_part(self.spec)

    def updated(self, wanted: Json) -> Json:
        return wanted | {"spec": updated(self.spec, wanted["spec"])}

    def mutable_values(self) -> Iterator[tuple[str, object]]:
        return mutable_values(self.spec)

    def launched(
        self, name: str, owner: str, hosts: Sequence[Sequence[str]], variables: Mapping[str, str]
    ) -> Json:
        spec = with_variables(preferring(self.spec, hosts), variables)
        for position in range(len(spec["tasks"])):
            at = ("tasks", position, "template", "metadata", "labels")
            spec = with_entries(spec, at, {marks.MANAGED: "true"})
        return self.manifest | {"spec": spec}
