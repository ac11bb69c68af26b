"""Reads a workload of any kind other than Volcano's Job, using the SDK's description of it."""

from collections.abc import Mapping
from contextlib import suppress

import orjson

from hyperfed import marks
from hyperfed.errors import HyperfedError
from hyperfed.jsontypes import Json
from hyperfed.kinds.batch.progress import NO_PROGRESS, Progress, carried_by
from hyperfed.kinds.parts import value_at
from hyperfed.kinds.phases import State
from hyperfed.kinds.reading import part_of, parts_of, state_of
from hyperfed.registry import kind_of
from hyperfed_agent.core import ownership
from hyperfed_agent.core.model import ENDED, ENDING, FinishedPods, Job, Pod, Ref, Task, cause, size

# A member stores whatever its CRD lets through, and anyone may have edited the outline.
_MISSHAPEN = (HyperfedError, AttributeError, LookupError, TypeError, ValueError)
_STATE = "hyperfed.io/state"
_CLEAN_POD_POLICIES = (("spec", "runPolicy", "cleanPodPolicy"), ("spec", "cleanPodPolicy"))
_TROUBLED = ("Failed", "Terminated", "Restarting")


def with_state(kind: Ref, obj: Json, *, wait: bool) -> Json:
    """Return the object with its state already evaluated, so that `read` needs no jq for it."""
    with suppress(*_MISSHAPEN):  # `read` meets the same fault, and reports it.
        if obj.get("status"):
            return obj | {_STATE: state_of(_typed(kind, obj), wait=wait)}
    return obj


def _typed(kind: Ref, obj: Json) -> Json:
    # The items of a list of a built-in kind don't say what they are.
    return obj | {"apiVersion": kind.api_version, "kind": kind.kind}


def read(cluster: str, kind: Ref, obj: Json) -> Job:
    obj = _typed(kind, obj)
    known = obj.pop(_STATE, None)
    ref = ownership.ref_of(kind, obj)
    tasks: tuple[Task, ...] = ()
    ends: tuple[FinishedPods, ...] = ()
    state, since, unreadable, source = State(""), "", None, b""
    progress, carried, withheld = NO_PROGRESS, NO_PROGRESS, None
    runs_with_pods = False
    try:
        if status := obj.get("status"):
            state, since = known if isinstance(known, State) else state_of(obj), _since(status)
        parts = parts_of(obj)
        tasks = tuple(Task(p.name, size(p.pods), size(p.minimum)) for p in parts)
        if any(part.metadata_at is None for part in parts):
            source = orjson.dumps(obj)
        adapter = kind_of(obj).adapter
        runs_with_pods = adapter.runs_with_pods
        ends = _ends(adapter.ended_pods(obj), tasks)
        if adapter.keeps_progress:
            progress, carried = Progress.of_status(status or {}), carried_by(obj)
            if parallelism := ownership.annotations(obj).get(marks.PARALLELISM):
                withheld = int(parallelism)
            if (
                state.phase == "Running"
                and progress == carried
                and not value_at(status, ("ready",))
            ):
                state = State()  # Only earlier attempts have run.
    except _MISSHAPEN as error:
        unreadable = cause("Unreadable", f"can't make sense of {ref}: {error}")
    phase, said = state.phase, cause(str(state.reason), str(state.message))
    if said.reason == "StatusUnreadable":
        phase, unreadable = "", said
    return Job(
        ref=ref,
        uid=obj["metadata"]["uid"],
        attempt=None if ownership.is_copy(obj, kind) else ownership.attempt_of(obj, ref, cluster),
        revision=ownership.revision_of(obj),
        needs=ownership.needs_of(obj, ref.namespace),
        deleted_at=obj["metadata"].get("deletionTimestamp") or "",
        phase=phase,
        since=since,
        waiting=phase in ("", "Pending"),
        ending=phase in ENDING,
        ended=phase in ENDED,
        tasks=tasks,
        replicas=sum(task.replicas for task in tasks),
        ends=ends,
        min_available=size(sum(task.min_available for task in tasks)),
        fence=ownership.fence_of(obj),
        annotated=bool(ownership.annotations(obj)),
        partitions=ownership.annotations(obj).get(marks.PARTITIONS, ""),
        array_task=ownership.annotations(obj).get(marks.ARRAY_TASK, ""),
        gpu_type=ownership.annotations(obj).get(marks.GPU_TYPE, ""),
        owned_objects=ownership.owned_objects_of(obj, ref.namespace),
        unreadable=unreadable,
        failure=said if phase in _TROUBLED and any(said) else None,
        source=source,
        runs_with_pods=runs_with_pods,
        keeps_pods=any(value_at(obj, path) == "None" for path in _CLEAN_POD_POLICIES),
        progress=progress,
        carried=carried,
        withheld_parallelism=withheld,
    )


def part_for(job: Job, pod: Pod, *, wait: bool) -> str:
    """The task of a pod that lacks our label, or "" if it can't be determined."""
    if not job.source:
        return ""
    try:
        return part_of(orjson.loads(job.source), orjson.loads(pod.raw_metadata), wait=wait)
    except _MISSHAPEN:
        return ""


def _since(status: Json) -> str:
    conditions = status.get("conditions")
    listed = conditions if isinstance(conditions, list) else ()
    stamps = (each.get("lastTransitionTime") for each in listed if isinstance(each, dict))
    return max((stamp for stamp in stamps if isinstance(stamp, str)), default="")


def _ends(counts: Mapping[str, Json], tasks: tuple[Task, ...]) -> tuple[FinishedPods, ...]:
    """The controller's own counts, which outlast pods that it has cleared away."""
    return tuple(
        FinishedPods(task.name, size(pods.get("succeeded")), size(pods.get("failed")))
        for task in tasks
        if (pods := counts.get(task.name.lower()))
    )
