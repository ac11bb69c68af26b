"""Handles a VCJob's `volumes`: creates or waits for their claims, and mounts them in every pod."""

import hashlib
from collections.abc import Container

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.plan import Notice, Plan, Write
from hyperfed_sandbox.standin.volcano.vcjob import Job

CLAIM = "PersistentVolumeClaim"


def _suffix(job: Job, position: int) -> str:
    """A name suffix. Volcano's is random, but a repeated decision must get the same one."""
    return hashlib.sha256(f"{job.uid}/{position}".encode()).hexdigest()[:12]


def provide(job: Job, existing: Container[str]) -> Plan | None:
    """What has to happen before the job gets its PodGroup and pods, if anything."""
    given: list[Json] = job.spec.get("volumes") or []
    volumes, writes = [], []
    for position, volume in enumerate(given):
        name = volume.get("volumeClaimName")
        if name and name not in existing:
            text = f"the job stays Pending until there is a claim {name}"
            return Plan(notices=[Notice("Job", job.obj, "PVCError", text, warning=True)])
        name = name or f"{job.name}-pvc-{_suffix(job, position)}"
        if name not in existing:
            claim = {"metadata": job.child_metadata(name), "spec": volume.get("volumeClaim")}
            writes.append(Write("create", CLAIM, claim))
        volumes.append(volume | {"volumeClaimName": name})
    if volumes == given:
        return None
    named = job.obj | {"spec": job.spec | {"volumes": volumes}}
    return Plan().then(*writes).then(Write("update", "Job", named))


def mount(job: Job, pod: Json) -> None:
    """Mount each volume claim once, in every container except the init containers."""
    paths: dict[str, str] = {}
    for volume in job.spec.get("volumes") or ():
        paths.setdefault(volume["volumeClaimName"], volume["mountPath"])
    for position, (claim, path) in enumerate(paths.items()):
        name = f"{job.name}-{_suffix(job, position)}"
        source = {"name": name, "persistentVolumeClaim": {"claimName": claim}}
        pod.setdefault("volumes", []).append(source)
        for container in pod.get("containers") or ():
            container.setdefault("volumeMounts", []).append({"name": name, "mountPath": path})
