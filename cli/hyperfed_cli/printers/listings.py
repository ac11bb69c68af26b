"""Defines the columns of `get pods` and `get events`, and what `describe pod` prints."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from hyperfed.jsontypes import Json
from hyperfed.listings import JobEvent, Pod
from hyperfed_cli.output import age, table
from hyperfed_cli.printers.tables import labels
from hyperfed_cli.printers.views import Listing, Row

_POD_FIELDS = (
    *("metadata.name", "metadata.namespace", "spec.nodeName", "status.phase", "status.podIP"),
    *("job", "cluster", "child", "task"),
)
_EVENT_FIELDS = (
    *("type", "reason", "job", "metadata.namespace"),
    *("involvedObject.kind", "involvedObject.name", "involvedObject.uid"),
)
_INDENT = "  "


def pod_listing(*, namespaces: bool) -> Listing[Pod]:
    def row(pod: Pod, wide: bool) -> Row:
        cells: Row = {"NAMESPACE": pod.namespace} if namespaces else {}
        cells |= {"NAME": pod.name, "READY": f"{pod.ready}/{pod.containers}", "STATUS": pod.status}
        cells |= {"RESTARTS": pod.restarts, "AGE": age(pod.created)}
        cells |= {"JOB": pod.job, "CLUSTER": pod.cluster}
        more: Row = {"IP": pod.ip or "-", "NODE": pod.node or "-", "ATTEMPT": pod.attempt}
        return cells | more if wide else cells

    return Listing(lambda pod: pod.object, lambda pod: f"pod/{pod.name}", row, _POD_FIELDS)


def event_listing(*, namespaces: bool) -> Listing[JobEvent]:
    def row(event: JobEvent, wide: bool) -> Row:
        cells: Row = {"NAMESPACE": event.namespace} if namespaces else {}
        cells |= {"LAST SEEN": age(event.time), "TYPE": event.type, "REASON": event.reason}
        cells |= {"OBJECT": event.job} | ({"TIME": event.object["lastTimestamp"]} if wide else {})
        return cells | {"MESSAGE": event.message}

    return Listing(lambda each: each.object, lambda each: f"event/{each.name}", row, _EVENT_FIELDS)


def pod_description(pod: Pod) -> str:
    status = pod.object["status"]
    facts = {
        "Name": pod.name,
        "Namespace": pod.namespace,
        "Job": pod.job,
        "Child": f"{pod.child}, attempt {pod.attempt}",
        "Task": pod.task,
        "Cluster": pod.cluster,
        "Node": pod.node,
        "IP": pod.ip,
        "Labels": labels(pod.object["metadata"].get("labels", {})),
        "Age": age(pod.created),
        "Status": pod.status,
        "Message": status.get("message", ""),
    }
    sections = [table((f"{name}:", fact) for name, fact in facts.items() if fact not in ("", "-"))]
    for title, field in (("Init containers", "initContainer"), ("Containers", "container")):
        if specs := pod.object["spec"].get(f"{field}s"):
            rows = _containers(specs, status.get(f"{field}Statuses", ()))
            sections.append(f"{title}:\n{table(rows, _INDENT)}")
    if conditions := status.get("conditions"):
        fields = ("type", "status", "reason", "message")
        cells = [[each.get(field) or "-" for field in fields] for each in conditions]
        sections.append(f"Conditions:\n{table([[*map(str.upper, fields)], *cells], _INDENT)}")
    return "\n\n".join(sections)


def _containers(specs: Sequence[Json], statuses: Sequence[Json]) -> Iterator[Sequence[object]]:
    yield "NAME", "IMAGE", "REQUESTS", "READY", "RESTARTS", "STATE"
    by_name = {status["name"]: status for status in statuses}
    for spec in specs:
        status = by_name.get(spec["name"], {})
        state, last = _state(status.get("state", {})), _state(status.get("lastState", {}))
        yield (
            spec["name"],
            spec.get("image", "-"),
            labels(spec.get("resources", {}).get("requests", {})),
            str(status.get("ready", False)).lower(),
            status.get("restartCount", 0),
            (state or "-") + f"; before that: {last}" * bool(last),
        )


def _state(state: Json) -> str:
    if (running := state.get("running")) is not None:
        began = running.get("startedAt")
        return f"Running for {age(datetime.fromisoformat(began))}" if began else "Running"
    if end := state.get("terminated"):
        return f"{end.get('reason') or 'Terminated'}, exit code {end.get('exitCode')}"
    waiting = state.get("waiting", {})
    return ": ".join(filter(None, map(waiting.get, ("reason", "message"))))
