"""The components of each built-in kind, with the defaults of its controller.

Each function takes an object that `hyperfed.manifests.check` has passed, or a member's copy of one.
"""

from collections.abc import Callable, Iterator

from hyperfed import registry
from hyperfed.jsontypes import Json
from hyperfed.kinds.hyperjob.splitting import split_of
from hyperfed.kinds.parts import Component, Part, Path, Scale, part_at, pod_template, value_at

REPLICA_MAPS = {
    registry.TFJOB: "tfReplicaSpecs",
    registry.PYTORCHJOB: "pytorchReplicaSpecs",
    registry.MPIJOB: "mpiReplicaSpecs",
}
_ONE = Scale.of(1)
_NO_BOUND = 2**31 - 1
_RAY_AUTOSCALER = {"requests": {"cpu": "500m", "memory": "512Mi"}}
_RAY_SUBMITTER = {"requests": {"cpu": "500m", "memory": "200Mi"}}


def _items(obj: Json, *path: str | int) -> Iterator[tuple[Path, Json]]:
    for position, item in enumerate(value_at(obj, path) or ()):
        yield (*path, position), item


def _part(obj: Json, name: str, scale: Scale, *template_at: str | int) -> Part:
    return part_at(obj, name, scale, (*template_at, "spec"), (*template_at, "metadata"))


def _pods(part: Part) -> Component:
    return Component(part.name, "Pod", part)


def _tasks(obj: Json, at: Path, counts: Callable[[int, int], int]) -> Iterator[Component]:
    for position, (path, task) in enumerate(_items(obj, *at, "tasks")):
        scale = Scale.of(counts(position, task.get("replicas") or 0))
        yield _pods(_part(obj, task.get("name") or f"default{position}", scale, *path, "template"))


def _vcjob(obj: Json) -> Iterator[Component]:
    return _tasks(obj, ("spec",), lambda _, replicas: replicas)


def _replicated_vcjob(obj: Json, at: Path, group: Json) -> Component:
    split, copies = split_of(group), Scale.of(group.get("replicas"))

    def count(position: int, replicas: int) -> int:
        if not split:
            return replicas * copies.now
        if split.mode != "auto" and not copies.now:
            return 0
        return split.pods if position == split.task else replicas

    tasks = tuple(_tasks(obj, (*at, "templateSpec"), count))
    shown = None if split and split.mode == "auto" else copies
    return Component(group["name"], "Job", None, tasks, shown)


def _hyperjob(obj: Json) -> Iterator[Component]:
    return (_replicated_vcjob(obj, *item) for item in _items(obj, "spec", "replicatedJobs"))


def _kubeflow(obj: Json) -> Iterator[Component]:
    kind = registry.kind_of(obj)
    at = ("spec", REPLICA_MAPS[kind])
    elastic = obj["spec"].get("elasticPolicy") or {}
    for role, spec in (value_at(obj, at) or {}).items():
        name, replicas = role.lower(), (spec or {}).get("replicas")
        if name == "worker" and kind is registry.MPIJOB:
            scale = Scale.of(replicas or 0)
        elif name == "worker":
            scale = Scale.of(replicas, elastic.get("minReplicas"), elastic.get("maxReplicas"))
        else:
            scale = Scale.of(replicas)
        yield _pods(_part(obj, name, scale, *at, role, "template"))


def _at_once(job: Json) -> Scale:
    """How many pods a batch Job runs side by side."""
    parallelism, completions = Scale.of(job.get("parallelism")).now, job.get("completions")
    return Scale.of(parallelism if completions is None else min(parallelism, completions))


def _jobset(obj: Json) -> Iterator[Component]:
    for path, item in _items(obj, "spec", "replicatedJobs"):
        job_at, jobs = (*path, "template", "spec"), Scale.of(item.get("replicas"))
        scale = jobs.times(_at_once(value_at(obj, job_at) or {}))
        part = _part(obj, item["name"], scale, *job_at, "template")
        yield Component(part.name, "Job", part, scale=jobs)


def _ray_head(obj: Json, at: Path) -> Part:
    cluster = value_at(obj, at)
    head = _part(obj, "head", _ONE, *at, "headGroupSpec", "template")
    if not cluster.get("enableInTreeAutoscaling"):
        return head
    resources = value_at(cluster, ("autoscalerOptions", "resources")) or _RAY_AUTOSCALER
    spec = head.template["spec"]
    containers = [*spec.get("containers", ()), {"name": "autoscaler", "resources": resources}]
    return head._replace(template=head.template | {"spec": spec | {"containers": containers}})


def _ray_scale(group: Json) -> Scale:
    if group.get("suspend"):
        return Scale.of(0)
    least, most = group.get("minReplicas"), group.get("maxReplicas")
    now = max(group.get("replicas") or 0, least or 0)
    scale = Scale.of(now if most is None else min(now, most), least, most)
    if most == _NO_BOUND or (most is None and least is not None):
        scale = scale._replace(maximum=None)
    return scale.times(Scale.of(group.get("numOfHosts") or 1))


def _ray_cluster(obj: Json, at: Path = ("spec",)) -> Iterator[Component]:
    yield _pods(_ray_head(obj, at))
    groups = []
    for path, group in _items(obj, *at, "workerGroupSpecs"):
        name = group["groupName"]
        unique = f"worker/{name}" if name in ("head", "submitter") else name
        groups.append(
            Component(name, "Pod", _part(obj, unique, _ray_scale(group), *path, "template"))
        )
    if groups:
        yield Component("worker", children=tuple(groups))


def _ray_job(obj: Json) -> Iterator[Component]:
    spec = obj["spec"]
    if spec.get("rayClusterSpec") and not spec.get("clusterSelector"):
        cluster = tuple(_ray_cluster(obj, ("spec", "rayClusterSpec")))
        yield Component("cluster", "RayCluster", children=cluster)
    if (spec.get("submissionMode") or "K8sJobMode") != "K8sJobMode":
        return
    if spec.get("submitterPodTemplate"):
        part = _part(obj, "submitter", _ONE, "spec", "submitterPodTemplate")
    else:
        pod = {"containers": [{"name": "ray-job-submitter", "resources": _RAY_SUBMITTER}]}
        part = Part("submitter", 1, 1, pod_template(None, pod), None, None, 1)
    yield Component("submitter", "Job", part)


def _leader_worker_set(obj: Json) -> Iterator[Component]:
    at = ("spec", "leaderWorkerTemplate")
    group, groups = value_at(obj, at), Scale.of(obj["spec"].get("replicas"))
    workers, parts = group.get("size") or 1, []
    # Without a template of its own, a leader is one more pod like the workers.
    if group.get("leaderTemplate"):
        workers -= 1
        parts.append(_part(obj, "leader", groups, *at, "leaderTemplate"))
    parts.append(_part(obj, "worker", groups.times(Scale.of(workers)), *at, "workerTemplate"))
    yield Component("group", children=tuple(map(_pods, parts)), scale=groups)


def _grove_scale(spec: Json, field: str) -> Scale:
    bounds = spec.get(field) or {}
    return Scale.of(spec.get("replicas") or 1, bounds.get("minReplicas"), bounds.get("maxReplicas"))


def _pod_clique_set(obj: Json) -> Iterator[Component]:
    at, sets = ("spec", "template"), Scale.of(obj["spec"].get("replicas"))
    alone = {item["name"]: path for path, item in _items(obj, *at, "cliques")}

    def clique(name: str, copies: Scale) -> Component:
        path = alone.pop(name)
        own = _grove_scale(value_at(obj, (*path, "spec")), "autoScalingConfig")
        part = part_at(obj, name, copies.times(own), (*path, "spec", "podSpec"), path)
        return Component(name, "PodClique", part)

    groups = []
    for _, group in _items(obj, *at, "podCliqueScalingGroups"):
        scale = sets.times(_grove_scale(group, "scaleConfig"))
        cliques = tuple(clique(name, scale) for name in group["cliqueNames"] if name in alone)
        groups.append(Component(group["name"], "PodCliqueScalingGroup", None, cliques, scale))
    yield from [clique(name, sets) for name in list(alone)]
    yield from groups


_CHILDREN: dict[registry.Kind, Callable[[Json], Iterator[Component]]] = {
    registry.HYPERJOB: _hyperjob,
    registry.VCJOB: _vcjob,
    **dict.fromkeys(registry.KUBEFLOW, _kubeflow),
    registry.JOBSET: _jobset,
    registry.RAYCLUSTER: _ray_cluster,
    registry.RAYJOB: _ray_job,
    registry.LEADER_WORKER_SET: _leader_worker_set,
    registry.POD_CLIQUE_SET: _pod_clique_set,
}


def root_of(obj: Json, kind: registry.Kind) -> Component:
    if kind is registry.BATCH_JOB:
        part = _part(obj, "main", _at_once(obj["spec"]), "spec", "template")
        return Component(kind.key, kind.name, part)
    return Component(kind.key, kind.name, children=tuple(_CHILDREN[kind](obj)))
