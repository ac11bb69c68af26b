"""Works out the JobSet that Kubeflow Trainer makes of a TrainJob and a runtime.

It follows the controller in all that decides a placement, and leaves out commands, the values of
variables, and what the plugins of the frameworks add, such as ports and host files.
"""

from collections.abc import Iterable, Iterator
from functools import partial

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed.kinds.parts import value_at
from hyperfed.kinds.paths import edited, with_entries, with_value
from hyperfed.kinds.trainjob import patches
from hyperfed.kinds.trainjob.runtimes import (
    ANCESTOR,
    CONTAINERS,
    INITIALIZERS,
    LATEST,
    NODE,
    POD_AT,
    TRAINER,
    Release,
    ancestor_of,
    containers_of,
    jobs_of,
    runtime_ref,
    without_values,
)
from hyperfed.registry import JOBSET

RESOLVED = "resolved"
"""The field of a child's template that holds the `release`, the `runtime` and their `jobSet`.

It is stored in the placement record, and no member gets it.
"""
JOBSET_AT = (RESOLVED, "jobSet")
_MOST_NAMED = 10


def resolved(job: Json, runtime: Json | None, release: Release = LATEST) -> Json:
    """Return the TrainJob with its JobSet. Without a runtime's spec, that is `assumed_runtime`."""
    jobset = jobset_of(job, runtime, release)
    own = {"release": int(release), "runtime": runtime, "jobSet": jobset}
    sizes = ",".join(
        f"{each['name']}={_pods_of(each)}" for each in jobset["spec"]["replicatedJobs"]
    )
    return with_entries(job | {RESOLVED: own}, ("metadata", "annotations"), {marks.POD_SETS: sizes})


def among_runtimes(job: Json, runtimes: Iterable[Json]) -> Json:
    """Return the TrainJob as `resolved` with its runtime, or as it is if that isn't among them."""
    wanted = runtime_ref(job)
    for runtime in runtimes:
        metadata = runtime["metadata"]
        if (runtime["kind"], metadata.get("namespace", ""), metadata.get("name")) == wanted:
            return resolved(job, runtime["spec"])
    return job


def _pods_of(replicated: Json) -> int:
    return int(replicated.get("replicas", 1)) * int(replicated["template"]["spec"]["parallelism"])


def assumed_runtime(spec: Json) -> Json:
    """Return the least that a runtime must have for Trainer to accept the TrainJob."""
    ancestors = {name: name for name in _initializers(spec)} | {NODE: TRAINER}
    jobs = []
    for name in dict.fromkeys((*ancestors, *patches.by_job(spec))):
        ancestor = ancestors.get(name, "")
        pod = {"spec": {"containers": [{"name": CONTAINERS.get(ancestor, name)}]}}
        metadata = {"labels": {ANCESTOR: ancestor}}
        jobs.append({"name": name, "template": {"metadata": metadata} | patches.of_pods(pod)})
    return {"mlPolicy": {}, "template": {"spec": {"replicatedJobs": jobs}}}


def _initializers(spec: Json) -> dict[str, Json]:
    given = spec.get("initializer") or {}
    return {name: given[field] for field, name in INITIALIZERS.items() if field in given}


def jobset_of(job: Json, runtime: Json | None, release: Release = LATEST) -> Json:
    spec = job["spec"]
    runtime = assumed_runtime(spec) if runtime is None else runtime
    own = patches.by_job(spec)
    jobs = [
        each | {"template": patches.merged(each["template"], own.get(each["name"], {}))}
        for each in jobs_of(runtime)
    ]
    policy, trainer = runtime.get("mlPolicy"), spec.get("trainer") or {}
    counts = _counts(jobs, policy, trainer.get("numNodes"))
    filled = [
        with_entries(
            _filled(each, spec, policy, release),
            ("template", "spec"),
            dict.fromkeys(("parallelism", "completions"), counts[each["name"]]),
        )
        for each in jobs
    ]
    template = runtime["template"]
    metadata = patches.merged(template.get("metadata") or {}, patches.set_metadata(spec))
    return {
        "apiVersion": JOBSET.api_version,
        "kind": JOBSET.name,
        "metadata": metadata | {"namespace": job["metadata"]["namespace"]},
        "spec": template["spec"] | {"replicatedJobs": filled},
    }


def _launcher_is_node(policy: Json | None) -> bool:
    return bool(value_at(policy, ("mpi", "runLauncherAsNode")))


def _counts(jobs: list[Json], policy: Json | None, nodes: int | None) -> dict[str, int]:
    counts = {job["name"]: job["template"]["spec"].get("parallelism", 1) for job in jobs}
    trainers = [job["name"] for job in jobs if ancestor_of(job) == TRAINER]
    if policy is not None:
        counts |= dict.fromkeys(trainers, policy.get("numNodes", 1))
    if nodes is None:
        return counts
    if value_at(policy, ("mpi",)) is None:
        return counts | dict.fromkeys(trainers[:1], nodes)
    # Here the label is on the launcher, and the nodes go by their name.
    return counts | {NODE: max(nodes - 1, 1) if _launcher_is_node(policy) else nodes}


def _filled(job: Json, spec: Json, policy: Json | None, release: Release) -> Json:
    """Return a replicated job with what the TrainJob's `trainer` or `initializer` gives it."""
    ancestor, trainer = ancestor_of(job), spec.get("trainer") or {}
    if ancestor in CONTAINERS:
        job = job | {"replicas": 1}
    if initializer := _initializers(spec).get(ancestor):
        name, change = ancestor, partial(_initializing, initializer)
    elif ancestor == TRAINER or (job["name"] == NODE and _launcher_is_node(policy)):
        ignored = ["image"] * (ancestor != TRAINER)
        ignored += ["resourcesPerNode"] * (policy is None and release >= Release.V2_3)
        given = {field: value for field, value in trainer.items() if field not in ignored}
        name, change = NODE, partial(_training, given, release)
    else:
        return job
    result: Json = edited(
        job,
        (*POD_AT, "spec", "containers"),
        lambda containers: [change(each) if each["name"] == name else each for each in containers],
    )
    return result


def _with_variables(container: Json, given: Json) -> Json:
    added = {"env": without_values(given["env"])} if given.get("env") else {}
    result: Json = patches.merged(container, added)
    return result


def _initializing(initializer: Json, container: Json) -> Json:
    if secret := initializer.get("secretRef"):
        sources = [*container.get("envFrom", ()), {"secretRef": secret}]
        container = with_value(container, ("envFrom",), sources)
    return _with_variables(container, initializer)


def _training(trainer: Json, release: Release, container: Json) -> Json:
    if "image" in trainer:
        container = container | {"image": trainer["image"]}
    if wanted := _amounts(trainer.get("resourcesPerNode")):
        # Earlier releases replace the runtime's resources whole.
        base = _amounts(container.get("resources")) if release >= Release.V2_3 else {}
        container = container | {"resources": patches.merged(base, wanted)}
    return _with_variables(container, trainer)


def _amounts(resources: Json | None) -> Json:
    return {
        side: found for side in ("limits", "requests") if (found := value_at(resources, (side,)))
    }


def obstacles(job: Json, runtime: Json, release: Release) -> Iterator[str]:
    """Yield why a cluster can't run the TrainJob, worded to follow the cluster's name."""
    spec, ref = job["spec"], runtime_ref(job)
    yield from (f"has {release}, which {lack}" for lack in _lacks(spec, release))
    subject, jobs = f"its {ref.kind} {ref.name}", {each["name"]: each for each in jobs_of(runtime)}
    if not jobs:
        yield f"{subject} has no replicatedJobs"
    wanted = {name: [name] for name in _initializers(spec)}
    for name, patch in patches.by_job(spec).items():
        named = (each["name"] for each in containers_of({"template": patch}))
        wanted[name] = [*wanted.get(name, ()), *named]
    for name, containers in wanted.items():
        if name not in jobs:
            yield f"{subject} has no job {name}, only {', '.join([*jobs][:_MOST_NAMED])}"
            continue
        present = [each["name"] for each in containers_of(jobs[name])]
        for absent in (each for each in containers if each not in present):
            only = ", ".join(present[:_MOST_NAMED])
            yield f"{subject} has no container {absent} in the job {name}, only {only}"
    for name, each in jobs.items():
        given = value_at(spec, ("trainer", "image")) and ancestor_of(each) == TRAINER
        for container in containers_of(each):
            if not (container.get("image") or (given and container["name"] == NODE)):
                yield f"{subject} has no image for the container {container['name']} of {name}"


def _lacks(spec: Json, release: Release) -> Iterator[str]:
    for patch in patches.by_job(spec).values():
        for what, since in patches.needs(patch):
            if since > release:
                yield f"can't patch {what}; that takes v2.{since.value}"
    if "activeDeadlineSeconds" in spec and release < Release.V2_2:
        yield "has no activeDeadlineSeconds; that takes v2.2"
    processes = value_at(spec, ("trainer", "numProcPerNode"))
    if processes in ("cpu", "gpu") and release >= Release.V2_2:
        yield f"takes a number for numProcPerNode, and not {processes}"
