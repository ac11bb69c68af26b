"""Defines the types in which the client returns the pods and the events of jobs."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from hyperfed.jsontypes import Json


@dataclass(frozen=True, slots=True)
class Pod:
    """A pod of a job, in a member cluster."""

    name: str
    namespace: str
    job: str
    """As KIND/NAME."""
    cluster: str
    child: str
    attempt: int
    task: str
    phase: str
    status: str
    """The word that kubectl would show, such as `Completed` or `CrashLoopBackOff`."""
    ready: int
    containers: int
    restarts: int
    node: str
    ip: str
    created: datetime
    object: Json = field(repr=False)
    """What `hyperfed get pods -o json` prints for it."""

    @classmethod
    def of(cls, obj: Json) -> Self:
        metadata, spec, status = obj["metadata"], obj["spec"], obj["status"]
        sidecars = {c["name"] for c in spec.get("initContainers", ()) if c.get("restartPolicy")}
        serving = sidecars | {container["name"] for container in spec["containers"]}
        statuses = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
        return cls(
            name=metadata["name"],
            namespace=metadata["namespace"],
            **{key: obj[key] for key in ("job", "cluster", "child", "attempt", "task")},
            phase=status.get("phase", "Pending"),
            status=_status(obj, sidecars),
            ready=sum(bool(each.get("ready")) for each in statuses if each["name"] in serving),
            containers=len(serving),
            restarts=sum(each.get("restartCount", 0) for each in statuses),
            node=spec.get("nodeName", ""),
            ip=status.get("podIP", ""),
            created=datetime.fromisoformat(metadata["creationTimestamp"]),
            object=obj,
        )


def _why_not_running(container: Json) -> str:
    state = container.get("state", {})
    if (end := state.get("terminated")) is not None:
        return str(end.get("reason") or f"ExitCode:{end.get('exitCode')}")
    return str(state.get("waiting", {}).get("reason", ""))


def _status(pod: Json, sidecars: set[str]) -> str:
    status = pod["status"]
    phase: str = status.get("phase", "Pending")
    if "deletionTimestamp" in pod["metadata"] and phase not in ("Succeeded", "Failed"):
        return "Terminating"
    if status.get("reason"):
        return str(status["reason"])
    if any(each.get("reason") == "SchedulingGated" for each in status.get("conditions", ())):
        return "SchedulingGated"
    inits = status.get("initContainerStatuses", ())
    for done, container in enumerate(inits):
        why = _why_not_running(container)
        serves = container["name"] in sidecars and (container.get("started") or phase != "Pending")
        if why != "Completed" and not serves:
            return f"Init:{done}/{len(inits)}" if why in ("", "PodInitializing") else f"Init:{why}"
    reasons = list(map(_why_not_running, status.get("containerStatuses", ())))
    if reasons and all(why == "Completed" for why in reasons):
        return "Completed"
    return next((why for why in reasons if why not in ("", "Completed")), phase)


@dataclass(frozen=True, slots=True)
class PodList:
    items: list[Pod]
    """By namespace and name."""
    missing: dict[str, str]
    """The clusters whose pods are not all there, each with the reason."""
    truncated: bool
    """Whether there are more than the limit."""


@dataclass(frozen=True, slots=True)
class JobEvent:
    """Something that the hub did to a job, or noticed about it."""

    name: str
    namespace: str
    job: str
    """As KIND/NAME."""
    time: datetime
    type: str
    reason: str
    message: str
    object: Json = field(repr=False)
    """What `hyperfed get events -o json` prints for it."""

    @classmethod
    def of(cls, obj: Json) -> Self:
        metadata, time = obj["metadata"], datetime.fromisoformat(obj["lastTimestamp"])
        said = obj["type"], obj["reason"], obj["message"]
        return cls(metadata["name"], metadata["namespace"], obj["job"], time, *said, obj)


@dataclass(frozen=True, slots=True)
class EventList:
    items: list[JobEvent]
    """The earliest first."""
    truncated: bool
    """Whether earlier ones were left out for the limit."""
