"""Simulates a kubelet. A pod's annotations, or its real command, say when and how it ends.

All of a pod's main containers start and end together. Init containers run before them, one at a
time, if the pod's commands really run. Otherwise they take no time.
"""

import math
import zlib
from dataclasses import dataclass, replace
from ipaddress import IPv4Address

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.node import device_plugins
from hyperfed_sandbox.standin.objects import (
    annotations,
    condition,
    deleting,
    ended,
    is_ready,
    parse_time,
    status_of,
    timestamp,
)
from hyperfed_sandbox.standin.plan import Plan, Write

RUN_SECONDS = "sandbox.hyperfed.io/run-seconds"
EXIT_CODE = "sandbox.hyperfed.io/exit-code"
STOP_SECONDS = "sandbox.hyperfed.io/stop-seconds"
READY = "sandbox.hyperfed.io/ready"

SIGKILL, SIGTERM = 137, 143
_FIRST_BACKOFF, _LONGEST_BACKOFF = 10, 300
_STABLE_SECONDS = 600
_SERVING = ("ReplicaSet", "StatefulSet")


@dataclass(frozen=True, slots=True)
class Run:
    """What the containers are doing, and since when."""

    state: str
    since: float
    restarts: int = 0
    last_exit: Json | None = None
    backoff: int = 0
    """The wait before the next restart."""
    init: int | None = None
    """The index of the init container that this is about, or None for the main containers."""


@dataclass(frozen=True, slots=True)
class Command:
    """A pod's command really runs, and has ended if there is an exit code."""

    exit_code: int | None = None


def current_run(pod: Json) -> Run | None:
    """What runs in the pod, according to its status."""
    run = _read(pod)
    return run if run and run.state == "running" and not ended(pod) else None


def is_sidecar(init_container: Json) -> bool:
    return init_container.get("restartPolicy") == "Always"


def sync_pod(pod: Json, node: Json | None, now: float, command: Command | None = None) -> Plan:
    if node is None or not is_ready(node):
        return Plan()
    if deleting(pod):
        return _stop(pod, now, command)
    if ended(pod):
        return Plan()
    before = _read(pod)
    if before is None and (message := device_plugins.refusal(pod, node)):
        failed = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": message}
        return Plan().then(Write("status", "Pod", pod | {"status": status_of(pod) | failed}))
    run = _advance(pod, before, now, command)
    plan = _report(pod, run, now)
    if run.state != "terminated":
        plan.wake_at = _due(pod, run, command)
    return plan


def _due(pod: Json, run: Run, command: Command | None) -> float:
    if command and run.state == "running":
        return math.inf if command.exit_code is None else 0
    if run.state == "waiting":
        return run.since + run.backoff
    serves = any(owner["kind"] in _SERVING for owner in pod["metadata"].get("ownerReferences", ()))
    return run.since + _number(pod, RUN_SECONDS, math.inf if serves else 5)


def _advance(pod: Json, run: Run | None, now: float, command: Command | None) -> Run:
    if run is None:
        return _next_run(pod, 0, now) if command else Run("running", now)
    if now < _due(pod, run, command):
        return run
    if run.state == "running":
        code = (command.exit_code or 0) if command else int(min(_number(pod, EXIT_CODE, 0), 255))
        if run.init is not None and code == 0:
            return _next_run(pod, run.init + 1, now)
        run = replace(run, last_exit=_exit(code, run.since, now))
        policy = pod["spec"].get("restartPolicy", "Always")
        if policy == "Never" or (policy == "OnFailure" and code == 0):
            return replace(run, state="terminated", since=now)
        if now - run.since > _STABLE_SECONDS:
            run = replace(run, backoff=0)
        if run.backoff:
            return replace(run, state="waiting", since=now)
    backoff = min(run.backoff * 2 or _FIRST_BACKOFF, _LONGEST_BACKOFF)
    return Run("running", now, run.restarts + 1, run.last_exit, backoff, run.init)


def _next_run(pod: Json, first: int, now: float) -> Run:
    """Start the next init container from the index `first`, or else the main containers."""
    inits = pod["spec"].get("initContainers", ())
    waited_for = (index for index in range(first, len(inits)) if not is_sidecar(inits[index]))
    return Run("running", now, init=next(waited_for, None))


def _stop(pod: Json, now: float, command: Command | None) -> Plan:
    grace = pod["metadata"].get("deletionGracePeriodSeconds", 0)
    if ended(pod):
        # With no grace left, only a finalizer holds the pod.
        return Plan().then(Write("release", "Pod", pod)) if grace else Plan()
    run = _read(pod) or Run("waiting", now)
    if command and run.state == "running":
        if command.exit_code is None:
            return Plan()
        last = _exit(command.exit_code, run.since, now)
        return _report(pod, replace(run, state="terminated", since=now, last_exit=last), now)
    needed = _number(pod, STOP_SECONDS, 0) if run.state == "running" else 0
    # The timestamp is rounded down, hence the extra second.
    deadline = parse_time(pod["metadata"]["deletionTimestamp"])
    done = deadline - grace + min(needed, grace) + 1
    if needed and grace and now < done:
        return Plan(wake_at=done)
    # As on a real node, the pod is seen to fail just before it goes.
    last_exit = _exit(SIGKILL if needed > grace else SIGTERM, run.since, now)
    return _report(pod, replace(run, state="terminated", since=now, last_exit=last_exit), now)


def _number(pod: Json, annotation: str, default: float) -> float:
    try:
        value = float(annotations(pod).get(annotation, default))
    except ValueError:
        return default
    return default if math.isnan(value) or value < 0 else value


def _exit(code: int, started: float, now: float) -> Json:
    return {
        "exitCode": code,
        "reason": "Error" if code else "Completed",
        "startedAt": timestamp(started),
        "finishedAt": timestamp(now),
    }


# Kubernetes' timestamps are whole seconds and it has no field for the back-off, so the container's
# id carries both. That way nothing has to be remembered here.
def _container_id(run: Run) -> str:
    return f"sandbox://{run.since:.3f}/{run.backoff}"


def _read(pod: Json) -> Run | None:
    status = status_of(pod)
    if run := _read_container((status.get("containerStatuses") or [{}])[0], None):
        return run
    # The pod has come as far as the last init container that has started.
    statuses = enumerate(status.get("initContainerStatuses", ()))
    runs = [_read_container(container, index) for index, container in statuses]
    return next(filter(None, reversed(runs)), None)


def _read_container(container: Json, init: int | None) -> Run | None:
    try:
        since, backoff = container["containerID"].removeprefix("sandbox://").split("/")
        [state] = container["state"]
        last_exit = container.get("lastState", {}).get("terminated")
        return Run(state, float(since), container["restartCount"], last_exit, int(backoff), init)
    except (LookupError, ValueError):
        return None


def pod_address(pod: Json) -> str:
    """One in 127.128.0.0/9, where a program on this machine can listen in the pod's place."""
    return str(
        IPv4Address("127.128.0.1") + zlib.crc32(pod["metadata"]["uid"].encode()) % (2**23 - 2)
    )


def _report(pod: Json, run: Run, now: float) -> Plan:
    initialized = run.init is None
    ready = initialized and run.state == "running" and annotations(pod).get(READY) != "false"
    phase = "Running" if initialized else "Pending"
    if run.state == "terminated" and run.last_exit:
        phase = "Failed" if run.last_exit["exitCode"] or not initialized else "Succeeded"
    before = status_of(pod)
    ip = pod_address(pod)
    status: Json = before | {
        "phase": phase,
        "podIP": ip,
        "podIPs": [{"ip": ip}],
        "startTime": before.get("startTime") or timestamp(now),
        "conditions": _conditions(pod, ready, run, now),
        "containerStatuses": [
            _container(c, run, ready) if initialized else _unstarted(c)
            for c in pod["spec"]["containers"]
        ],
    }
    if containers := pod["spec"].get("initContainers"):
        started = parse_time(status["startTime"])
        status["initContainerStatuses"] = [
            _init_container(pod, index, run, started, now) for index in range(len(containers))
        ]
    parts = ("phase", "containerStatuses", "initContainerStatuses")
    if all(status.get(part) == before.get(part) for part in parts):
        return Plan()
    return Plan().then(Write("status", "Pod", pod | {"status": status}))


def _container(container: Json, run: Run, ready: bool) -> Json:
    name = container["name"]
    details = {
        "running": {"startedAt": timestamp(run.since)},
        "waiting": {
            "reason": "CrashLoopBackOff",
            "message": f"back-off {run.backoff}s restarting failed container={name}",
        },
        "terminated": run.last_exit,
    }
    has_past = run.last_exit and run.state != "terminated"
    return {
        "name": name,
        "image": container.get("image", ""),
        "imageID": "",
        "containerID": _container_id(run),
        "ready": ready,
        "started": run.state == "running",
        "restartCount": run.restarts,
        "state": {run.state: details[run.state]},
        "lastState": {"terminated": run.last_exit} if has_past else {},
    }


def _unstarted(container: Json) -> Json:
    return {
        "name": container["name"],
        "image": container.get("image", ""),
        "imageID": "",
        "ready": False,
        "started": False,
        "restartCount": 0,
        "state": {"waiting": {"reason": "PodInitializing"}},
        "lastState": {},
    }


def _init_container(pod: Json, index: int, run: Run, started: float, now: float) -> Json:
    container = pod["spec"]["initContainers"][index]
    if run.init is not None and index >= run.init:
        return _container(container, run, False) if index == run.init else _unstarted(container)
    if is_sidecar(container) and run.state != "terminated":
        return _container(container, Run("running", started), True)
    statuses = status_of(pod).get("initContainerStatuses")
    earlier = _read_container(statuses[index], index) if statuses else None
    if not earlier or is_sidecar(container):
        done = Run("terminated", started, last_exit=_exit(0, started, started))
    elif earlier.state == "terminated":
        return dict(status_of(pod)["initContainerStatuses"][index])
    else:
        done = replace(earlier, state="terminated", last_exit=_exit(0, earlier.since, now))
    return _container(container, done, True)


def _conditions(pod: Json, ready: bool, run: Run, now: float) -> list[Json]:
    values = {"PodScheduled": True, "Initialized": run.init is None}
    values |= {"ContainersReady": ready, "Ready": ready}
    conditions = [c for c in status_of(pod).get("conditions") or () if c["type"] not in values]
    for kind, value in values.items():
        old = condition(pod, kind)
        since = old.get("lastTransitionTime") if old.get("status") == str(value) else None
        new = {"type": kind, "status": str(value), "lastTransitionTime": since or timestamp(now)}
        if not value and kind == "Initialized":
            new["reason"] = "ContainersNotInitialized"
        elif not value:
            new["reason"] = "PodCompleted" if run.state == "terminated" else "ContainersNotReady"
        conditions.append(new)
    return conditions
