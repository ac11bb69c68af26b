"""Reads Volcano's Job, called a VCJob here."""

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed_agent.core import ownership
from hyperfed_agent.core.model import ENDED, ENDING, FinishedPods, Job, Ref, Task, size

TYPE = Ref("batch.volcano.sh/v1alpha1", "Job")
JOB_LABEL = "volcano.sh/job-name"
TASK_LABEL = "volcano.sh/task-spec"


def read(cluster: str, obj: Json) -> Job:
    ref = ownership.ref_of(TYPE, obj)
    spec = obj.get("spec") or {}
    tasks = tuple(_task(index, task) for index, task in enumerate(spec.get("tasks") or ()))
    status = obj.get("status") or {}
    state = status.get("state") or {}
    phase = state.get("phase", "")
    counts = {
        task: (entry or {}).get("phase") or {}
        for task, entry in (status.get("taskStatusCount") or {}).items()
    }
    return Job(
        ref=ref,
        uid=obj["metadata"]["uid"],
        attempt=ownership.attempt_of(obj, ref, cluster),
        revision=ownership.revision_of(obj),
        needs=ownership.needs_of(obj, ref.namespace),
        deleted_at=obj["metadata"].get("deletionTimestamp") or "",
        phase=phase,
        since=state.get("lastTransitionTime") or "",
        waiting=phase in ("", "Pending"),
        ending=phase in ENDING,
        ended=phase in ENDED,
        tasks=tasks,
        replicas=sum(task.replicas for task in tasks),
        ends=tuple(
            FinishedPods(task, pods.get("Succeeded", 0), pods.get("Failed", 0))
            for task, pods in counts.items()
        ),
        min_available=size(spec.get("minAvailable") or sum(t.min_available for t in tasks)),
        fence=ownership.fence_of(obj),
        annotated=bool(ownership.annotations(obj)),
        partitions=ownership.annotations(obj).get(marks.PARTITIONS, ""),
        array_task=ownership.annotations(obj).get(marks.ARRAY_TASK, ""),
        gpu_type=ownership.annotations(obj).get(marks.GPU_TYPE, ""),
        gpu_size=ownership.annotations(obj).get(marks.GPU_SIZE, ""),
        retries=size(status.get("retryCount")),
    )


def _task(index: int, task: Json) -> Task:
    replicas = size(task.get("replicas"))
    name = task.get("name") or f"default{index}"
    return Task(name, replicas, size(task.get("minAvailable", replicas)))
