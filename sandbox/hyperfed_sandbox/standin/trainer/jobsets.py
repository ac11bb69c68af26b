"""Reconciles a JobSet as its controller does. The member's real controller runs its batch Jobs."""

import copy
from collections import Counter

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import child_metadata, deleting, key_of, status_of
from hyperfed_sandbox.standin.plan import Plan, Write
from hyperfed_sandbox.standin.trainer.conditions import holds, saving, with_condition, with_status
from hyperfed_sandbox.standin.trainer.patching import merge, upsert
from hyperfed_sandbox.standin.trainer.trainjobs import Find

_CONTROLLER = "jobset.sigs.k8s.io/jobset-controller"
_LABEL = "jobset.sigs.k8s.io/"
_STATES = ("ready", "succeeded", "failed", "active", "suspended")


def reconcile_jobset(jobset: Json, owned: list[Json], find: Find, now: float) -> Plan:
    """`owned` are the batch Jobs that it controls, from this restart or an earlier one."""
    plan, spec = Plan(), jobset["spec"]
    if deleting(jobset) or spec.get("managedBy", _CONTROLLER) != _CONTROLLER:
        return plan
    restarts = str(status_of(jobset).get("restarts", 0))
    current = [job for job in owned if _label(job, "restart-attempt") == restarts]
    counts = {each["name"]: _count(each["name"], current) for each in spec["replicatedJobs"]}
    listed = [{"name": name} | {s: own[s] for s in _STATES} for name, own in counts.items()]
    new = with_status(jobset, replicatedJobsStatus=listed)
    if holds(jobset, "Completed", "Failed"):
        plan.then(*saving("JobSet", jobset, new))
        return plan.then(*_deletions([j for j in owned if not holds(j, "Complete", "Failed")]))
    if (ended := _outcome(new, counts, now)) is not new:
        return plan.then(*saving("JobSet", jobset, ended))
    if spec.get("suspend"):
        new = with_condition(new, "Suspended", "SuspendedJobs", "it is suspended", now)
        plan.then(*saving("JobSet", jobset, new))
        return plan.then(*_deletions([job for job in owned if not holds(job, "Complete")]))
    new = with_condition(new, "Suspended", "ResumeJobs", "it is resumed", now, true=False)
    plan.then(*saving("JobSet", jobset, new))
    plan.then(*_deletions([job for job in owned if job not in current]))
    for step in (_shared_objects(jobset), [("BatchJob", job) for job in _due(jobset, counts)]):
        plan.then(*(Write("create", k, obj) for k, obj in step if not find(k, key_of(obj)[1])))
    return plan


def _label(job: Json, name: str) -> str:
    return str(job["metadata"].get("labels", {}).get(_LABEL + name, ""))


def _deletions(jobs: list[Json]) -> list[Write]:
    return [Write("delete", "BatchJob", job) for job in jobs if not deleting(job)]


def _count(name: str, jobs: list[Json]) -> Counter[str]:
    """It counts Jobs, and not pods."""
    counts = Counter[str]()
    for job in (job for job in jobs if _label(job, "replicatedjob-name") == name):
        status, spec = status_of(job), job["spec"]
        if holds(job, "Complete", "Failed"):
            counts["succeeded" if holds(job, "Complete") else "failed"] += 1
            continue
        pods = min(spec["parallelism"], spec.get("completions", spec["parallelism"]))
        counts["ready"] += status.get("ready", 0) + status.get("succeeded", 0) >= pods
        counts["active"] += status.get("active", 0) > 0
    return counts


def _replicas(jobset: Json) -> dict[str, int]:
    return {each["name"]: each.get("replicas", 1) for each in jobset["spec"]["replicatedJobs"]}


def _outcome(jobset: Json, counts: dict[str, Counter[str]], now: float) -> Json:
    """Return the JobSet after its failure or success policy, or the same if neither applies."""
    spec, restarts = jobset["spec"], status_of(jobset).get("restarts", 0)
    if failed := next((name for name, own in counts.items() if own["failed"]), ""):
        if restarts < spec.get("failurePolicy", {}).get("maxRestarts", 0):
            return with_status(jobset, restarts=restarts + 1, restartsCountTowardsMax=restarts + 1)
        reason = "ReachedMaxRestarts" if "failurePolicy" in spec else "FailedJobs"
        ended = with_condition(jobset, "Failed", reason, f"a Job of {failed} has failed", now)
        return with_status(ended, terminalState="Failed")
    policy, replicas = spec.get("successPolicy", {}), _replicas(jobset)
    targets = policy.get("targetReplicatedJobs") or replicas
    wanted = 1 if policy.get("operator") == "Any" else sum(replicas[name] for name in targets)
    if sum(counts[name]["succeeded"] for name in targets) < max(wanted, 1):
        return jobset
    ended = with_condition(jobset, "Completed", "AllJobsCompleted", "its Jobs have completed", now)
    return with_status(ended, terminalState="Completed")


def _due(jobset: Json, counts: dict[str, Counter[str]]) -> list[Json]:
    """Return the Jobs that should exist by now."""
    replicas, jobs = _replicas(jobset), list[Json]()

    def reached(name: str, status: str) -> bool:
        states = ("succeeded",) if status == "Complete" else ("ready", "succeeded", "failed")
        return sum(counts[name][state] for state in states) == replicas[name]

    in_order = jobset["spec"].get("startupPolicy", {}).get("startupPolicyOrder") == "InOrder"
    for each in jobset["spec"]["replicatedJobs"]:
        if all(reached(other["name"], other["status"]) for other in each.get("dependsOn", ())):
            jobs += (_new_job(jobset, each, index) for index in range(replicas[each["name"]]))
        if in_order and not reached(each["name"], "Ready"):
            break
    return jobs


def _subdomain(jobset: Json) -> str:
    """Return "" if its pods are to have no host names."""
    network = jobset["spec"].get("network", {})
    named = network.get("subdomain") or key_of(jobset)[1]
    return named if network.get("enableDNSHostnames", True) else ""


def _claims(jobset: Json) -> list[tuple[str, Json]]:
    """Return each claim, with the name of its volume."""
    claims = []
    for policy in jobset["spec"].get("volumeClaimPolicies", ()):
        for template in policy.get("templates", ()):
            volume = template["metadata"]["name"]
            metadata = child_metadata(jobset, f"{volume}-{key_of(jobset)[1]}")
            if policy.get("retentionPolicy", {}).get("whenDeleted") == "Retain":
                del metadata["ownerReferences"]
            claims.append((volume, {"metadata": metadata, "spec": template["spec"]}))
    return claims


def _shared_objects(jobset: Json) -> list[tuple[str, Json]]:
    objects = [("PersistentVolumeClaim", claim) for _, claim in _claims(jobset)]
    if name := _subdomain(jobset):
        selector = {f"{_LABEL}jobset-name": key_of(jobset)[1]}
        spec = {"clusterIP": "None", "selector": selector, "publishNotReadyAddresses": True}
        objects.append(("Service", {"metadata": child_metadata(jobset, name), "spec": spec}))
    return objects


def _new_job(jobset: Json, replicated: Json, index: int) -> Json:
    name, job = key_of(jobset)[1], copy.deepcopy(replicated["template"])
    facts = {
        "jobset-name": name,
        "replicatedjob-name": replicated["name"],
        "job-index": index,
        "restart-attempt": status_of(jobset).get("restarts", 0),
    }
    marks = {_LABEL + key: str(value) for key, value in facts.items()}
    for holder in (job, job["spec"]["template"]):
        merge(holder, {"metadata": {"labels": marks, "annotations": marks}})
    job["metadata"] |= child_metadata(jobset, f"{name}-{replicated['name']}-{index}")
    job["spec"].setdefault("completionMode", "Indexed")
    pod = job["spec"]["template"]["spec"]
    pod.setdefault("restartPolicy", "OnFailure")
    if subdomain := _subdomain(jobset):
        pod["subdomain"] = subdomain
    containers = (*pod.get("initContainers", ()), *pod["containers"])
    mounted = {mount["name"] for each in containers for mount in each.get("volumeMounts", ())}
    for volume, claim in _claims(jobset):
        if volume in mounted:
            source = {"persistentVolumeClaim": {"claimName": key_of(claim)[1]}}
            upsert(pod, "volumes", {"name": volume} | source)
    result: Json = job
    return result
