"""Reduces objects and their statuses to the rows that pages show. It does no I/O."""

from collections import Counter
from collections.abc import Iterable, Mapping

import orjson

from hyperfed import summaries
from hyperfed.jsontypes import Json
from hyperfed.quantity import UNIT, is_accelerator, parse_quantity
from hyperfed.registry import JOBFLOW
from hyperfed.resources import Resource
from hyperfed.sharing.units import accelerators_charged
from hyperfed.v1.logs_pb2 import Failure
from hyperfed_hub.model.records import Placement
from hyperfed_hub.status.gpu_inventory import COUNTS
from hyperfed_services.store.format import Stored

_LAST_LINES = 6


def workload_row(stored: Stored, obj: Json, placement: Placement | None) -> Json:
    status = Resource.from_json(orjson.dumps(obj)).status
    row: Json = {
        "kind": stored.kind.key,
        "kindName": stored.kind.name,
        "namespace": stored.name[0],
        "name": stored.name[1],
        "uid": stored.uid,
        "created": stored.created,
        "phase": status.phase,
        "message": summaries.headline(status),
    }
    if stored.kind is JOBFLOW or not stored.workload:
        clusters = {name for step in status.steps for name in step.clusters}
        return row | {"steps": summaries.step_count(status), "clusters": sorted(clusters)}
    holding = placement.children.values() if placement else ()
    requests = [child.charge for child in holding]
    return row | {
        "queue": stored.workload.queue,
        "pods": summaries.pod_summary(status),
        "gpus": sum(map(accelerators_charged, requests)) / UNIT,
        "clusters": sorted({child.cluster for child in status.children if child.cluster}),
    }


def failure_row(failure: Failure) -> Json:
    lines = failure.lines.text.decode(errors="replace").split("\n")[:-1]
    return {
        "pod": failure.lines.pod,
        "cluster": failure.origin.cluster,
        "attempt": failure.origin.attempt,
        "exitCode": failure.exit_code,
        "reason": failure.reason,
        "at": failure.finished_at or failure.seen_at,
        "lines": [line.partition(" ")[2] for line in lines[-_LAST_LINES:]],
    }


def cluster_row(obj: Json, running: int) -> Json:
    item = Resource.from_json(orjson.dumps(obj))
    status = obj["status"]
    return {
        "name": item.name,
        "phase": status["phase"],
        "restriction": summaries.cluster_restriction(item),
        "message": status["conditions"][0]["message"],
        "region": item.spec.get("region", ""),
        "version": status.get("kubernetesVersion", ""),
        "nodes": status.get("nodes"),
        "running": running,
    }


def gpu_row(count: Json) -> Json:
    """`count` is a row of `get gpus`. GPUs without a type go by their resource."""
    return count | {"name": count["type"] or count["resource"]}


def gpu_totals(counts: Iterable[Json]) -> list[Json]:
    """Adds up the clusters' rows by type. The largest gang is that of the best single cluster."""
    by_name: dict[str, list[Json]] = {}
    for count in counts:
        by_name.setdefault(count["name"], []).append(count)
    return [
        max(own, key=lambda count: count["largestGang"]["gpus"])
        | {field: round(sum(count[field] for count in own), 3) for field in COUNTS}
        | {"clusters": len({count["cluster"] for count in own})}
        for own in by_name.values()
    ]


def queue_row(name: str, obj: Json | None, phases: Counter[str]) -> Json:
    """Workloads may name a queue that has no object."""
    spec = obj.get("spec", {}) if obj else {}
    used: Mapping[str, str] = obj["status"].get("allocated", {}) if obj else {}
    quota = spec.get("capability", {})
    return {
        "name": name,
        "weight": spec.get("weight") or 1,
        "priority": spec.get("priority", 0),
        "phases": phases,
        "resources": [
            _usage(resource, used.get(resource, "0"), quota.get(resource))
            for resource in sorted({*quota, *filter(is_accelerator, used)})
        ],
    }


def _usage(resource: str, used: str, quota: str | int | None) -> Json:
    usage: Json = {"name": resource, "used": used}
    if quota is None:
        return usage
    limit = _number(quota)
    return usage | {"quota": str(quota), "share": _number(used) / limit if limit else 1}


def _number(quantity: str | int) -> float:
    return parse_quantity(quantity) / UNIT
