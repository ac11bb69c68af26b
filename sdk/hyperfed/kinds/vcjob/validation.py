"""Validates a Volcano Job as Volcano's webhook does, and warns of likely slips."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from hyperfed.jsontypes import Json
from hyperfed.kinds.vcjob.model import Task, VCJob, VCJobSpec
from hyperfed.manifests.parsing.plain import mapping_at, mappings_at
from hyperfed.manifests.validation import derived_names, workloads
from hyperfed.manifests.validation.pod_fields import check_fields
from hyperfed.manifests.validation.pod_template import check_template
from hyperfed.manifests.validation.report import Report, at, did_you_mean, not_among, show
from hyperfed.manifests.validation.schema import Schema
from hyperfed.manifests.validation.workloads import task_name
from hyperfed.pods import amounts
from hyperfed.quantity import UNIT
from hyperfed.topology.constraints import from_volcano

_PLUGINS = ("env", "svc", "ssh", "pytorch", "tensorflow", "mpi", "ray", "hcclrank")
_OUTER_FIELDS = tuple(
    {field.alias or name: None for name, field in model.model_fields.items()}
    for model in (Task, VCJobSpec)
)


def check_vcjob(obj: Json, report: Report) -> None:
    workloads.check_annotations(obj, report)
    spec = mapping_at(obj, "spec")
    if not check_job_spec(spec, "spec", report):
        return
    counts = [task.get("replicas", 0) for task in spec["tasks"]]
    warn_of_partial_gang(spec, "spec", report)
    if workloads.check_pod_count(sum(counts), "spec.tasks", report):
        derived_names.check_names(obj, [derived_names.Child("", spec, counts)], report)


def check_job_spec(spec: Json, path: str, report: Report) -> bool:
    """Check a job's spec. Return whether the fields outside pod templates have the right types."""
    sound = report.sound(path)
    tasks = list(mappings_at(spec, "tasks", path))
    for where, task in tasks:
        if isinstance(task.get("template"), dict):
            check_template(task["template"], f"{where}.template", report, _OUTER_FIELDS)
    if not sound:
        return False
    names = [task_name(task, index) for index, task in enumerate(spec["tasks"])]
    report.unique((f"{path}.tasks[{index}].name", name) for index, name in enumerate(names))
    for where, task in tasks:
        _check_task(task, where, report)
    total = sum(task.get("replicas", 0) for task in spec["tasks"])
    if spec.get("minAvailable", 0) > total:
        message = f"{spec['minAvailable']} is more than the {total} pods of all tasks"
        report.error(f"{path}.minAvailable", message)
    if spec.get("queue") == "root":
        report.error(f"{path}.queue", "the root queue takes no jobs")
    _check_policies(spec, path, report)
    _check_topology(spec, path, report)
    _check_dependencies(tasks, names, f"{path}.tasks", report)
    _check_plugins(spec.get("plugins", {}), names, f"{path}.plugins", report)
    _check_volumes(spec, path, report)
    _warn_of_endless_pods(spec, tasks, report)
    return True


def _task_minimum(task: Json) -> int:
    partitions = task.get("partitionPolicy", {})
    least = partitions.get("minPartitions", 0) * partitions.get("partitionSize", 0)
    minimum: int = task.get("minAvailable", least or task.get("replicas", 0))
    return minimum


def warn_of_partial_gang(spec: Json, path: str, report: Report) -> None:
    total = sum(task.get("replicas", 0) for task in spec["tasks"])
    minimum = spec.get("minAvailable") or sum(map(_task_minimum, spec["tasks"]))
    if minimum < total:
        report.warn(
            f"{path}.minAvailable",
            f"the gang is {minimum} of {total} pods, so Volcano may start and complete it in part",
            f"set it to {total} if the job needs every pod",
        )


def _check_task(task: Json, path: str, report: Report) -> None:
    replicas = task.get("replicas", 0)
    if "replicas" not in task:
        report.warn(f"{path}.replicas", "is not set, so the task has no pods")
    if task.get("minAvailable", 0) > replicas:
        message = f"{task['minAvailable']} is more than the task's {replicas} replicas"
        report.error(f"{path}.minAvailable", message)
    _check_policies(task, path, report)
    if "partitionPolicy" in task:
        _check_partitions(task, path, report)
    if task.get("topologyPolicy", "none") != "none" and report.sound(f"{path}.template"):
        pod = task["template"]["spec"]
        for container in (*pod.get("initContainers", ()), *pod["containers"]):
            resources = container.get("resources", {})
            cpu = amounts(resources.get("requests") or resources.get("limits")).get("cpu", 0)
            if not cpu or cpu % UNIT:
                message = f"needs whole CPUs in every container, also in {show(container['name'])}"
                report.error(f"{path}.topologyPolicy", message)


def _check_partitions(task: Json, path: str, report: Report) -> None:
    policy = task["partitionPolicy"]
    size, total = policy["partitionSize"], policy["totalPartitions"]
    least = policy.get("minPartitions", 0)
    if task.get("replicas", 0) != size * total:
        report.error(f"{path}.replicas", f"must be {size * total}: {total} partitions of {size}")
    if least > total:
        report.error(f"{path}.partitionPolicy.minPartitions", f"is more than the {total} there are")
    elif least and _task_minimum(task) != size * least:
        message = f"must be {size * least}: {least} partitions of {size}"
        report.error(f"{path}.minAvailable", message)
    _check_topology(policy, f"{path}.partitionPolicy", report)


def _check_topology(owner: Json, path: str, report: Report) -> None:
    topology = owner.get("networkTopology", {})
    if "highestTierAllowed" in topology and topology.get("highestTierName"):
        message = "takes highestTierAllowed or highestTierName, not both"
        report.error(f"{path}.networkTopology", message)
    elif "networkTopology" in owner and not from_volcano(owner, ""):
        hint = "set highestTierName or highestTierAllowed"
        report.warn(f"{path}.networkTopology", "names no tier, so it has no effect", hint)


def _check_policies(owner: Json, path: str, report: Report) -> None:
    triggers: list[tuple[str, str | int]] = []
    for where, policy in mappings_at(owner, "policies", path):
        events = {e: f"{where}.events[{i}]" for i, e in enumerate(policy.get("events", ()))}
        if "event" in policy:
            events[policy["event"]] = f"{where}.event"
        if bool(events) == ("exitCode" in policy):
            report.error(where, "needs either events or an exitCode")
        elif policy.get("exitCode") == 0:
            report.error(f"{where}.exitCode", "0 is not a failure")
        elif not events:
            triggers.append((f"{where}.exitCode", policy["exitCode"]))
        triggers.extend((place, event) for event, place in events.items())
    report.unique(triggers)
    named = {trigger: where for where, trigger in triggers if isinstance(trigger, str)}
    if "*" in named and len(named) > 1:
        report.error(named["*"], "'*' can't stand beside other events")


def _check_dependencies(
    tasks: list[tuple[str, Json]], names: Sequence[str], path: str, report: Report
) -> None:
    graph = {}
    known = set(names)
    for name, (where, task) in zip(names, tasks, strict=True):
        if "dependsOn" not in task:
            continue
        graph[name] = task["dependsOn"].get("name", [])
        for index, target in enumerate(graph[name]):
            if target not in known:
                message, hint = f"there is no task {show(target)}", did_you_mean(target, names)
                report.error(f"{where}.dependsOn.name[{index}]", message, hint)
        if task["dependsOn"].get("iteration") not in (None, "", "any", "all"):
            report.warn(f"{where}.dependsOn.iteration", "is neither any nor all, and counts as all")
    try:
        if graph:
            TopologicalSorter(graph).prepare()
    except CycleError as error:
        report.error(path, f"dependsOn forms a cycle: {show(' -> '.join(error.args[1][::-1]))}")


def _check_plugins(plugins: Json, tasks: Sequence[str], path: str, report: Report) -> None:
    for name in plugins:
        if name not in _PLUGINS:
            report.error(at(path, name), not_among(name, _PLUGINS), did_you_mean(name, _PLUGINS))
    if "mpi" in plugins:
        master = "master"
        for flag, following in zip(plugins["mpi"], [*plugins["mpi"][1:], ""], strict=False):
            name, equals, value = flag.partition("=")
            if name in ("-master", "--master"):
                master = value if equals else following
        if master not in tasks:
            hint = "name another task with --master=NAME"
            report.error(f"{path}.mpi", f"needs its master task, {show(master)}", hint)


def _check_volumes(spec: Json, path: str, report: Report) -> None:
    volumes = list(mappings_at(spec, "volumes", path))
    for where, volume in volumes:
        if ":" in volume["mountPath"]:
            report.error(f"{where}.mountPath", "must not contain ':'")
        if bool(volume.get("volumeClaimName")) == ("volumeClaim" in volume):
            report.error(where, "needs exactly one of volumeClaimName and volumeClaim")
        if "volumeClaim" in volume:
            claim = f"{where}.volumeClaim"
            check_fields(volume["volumeClaim"], "PersistentVolumeClaimSpec", claim, report)
    report.unique((f"{where}.mountPath", volume["mountPath"]) for where, volume in volumes)


def _warn_of_endless_pods(spec: Json, tasks: list[tuple[str, Json]], report: Report) -> None:
    owners = (spec, *spec["tasks"])
    if any(p["action"] == "CompleteJob" for owner in owners for p in owner.get("policies", ())):
        return
    endless, mortal = [], 0
    for where, task in tasks:
        if mapping_at(task["template"], "spec").get("restartPolicy") not in (None, "", "Always"):
            mortal += task.get("replicas", 0)
        elif task.get("replicas"):
            endless.append(where)
    if mortal >= spec.get("minSuccess", mortal + 1):
        return
    for where in endless:
        report.warn(
            f"{where}.template.spec.restartPolicy",
            "is Always or unset, so these pods restart when they exit and the job never finishes",
            "use OnFailure or Never, or a policy with the action CompleteJob",
        )


SCHEMA = Schema(VCJob, check_vcjob)
