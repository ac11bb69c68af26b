"""Maintains a job's PodGroup, as the operator does with `--gang-scheduler-name=volcano`."""

from collections import Counter
from dataclasses import dataclass

from hyperfed.jsontypes import Json
from hyperfed.pods import amounts
from hyperfed.quantity import format_quantity
from hyperfed_sandbox.standin.kubeflow.job import Role, TrainingJob
from hyperfed_sandbox.standin.objects import GROUP_NAME, TASK, annotations, phase_of
from hyperfed_sandbox.standin.plan import Write


@dataclass(frozen=True, slots=True)
class GangScheduling:
    """A job's gang scheduling state. It exists only if the operator has that flag."""

    group: Json | None
    """The PodGroup of the job's name. The operator doesn't ask whose it is."""

    @property
    def admitted(self) -> bool:
        return self.group is not None and phase_of(self.group) not in ("", "Pending")

    def sync(self, job: TrainingJob) -> list[Write]:
        if self.group is None:
            metadata = job.child_metadata(job.name) | {"annotations": annotations(job.obj)}
            return [Write("create", "PodGroup", {"metadata": metadata, "spec": _spec(job, "")})]
        spec = _spec(job, self.group["spec"].get("queue", ""))
        update = Write("update", "PodGroup", self.group | {"spec": spec})
        return [] if spec == self.group["spec"] else [update]

    def removal(self) -> list[Write]:
        return [Write("delete", "PodGroup", self.group)] if self.group else []


def joined(pod: Json, job: TrainingJob, role: Role) -> Json:
    """The pod as a member of the job's PodGroup. It keeps a scheduler that it names."""
    marks = annotations(pod) | {GROUP_NAME: job.name, TASK: role.name.lower()}
    spec = pod["spec"] | {"schedulerName": pod["spec"].get("schedulerName") or "volcano"}
    return {"metadata": pod["metadata"] | {"annotations": marks}, "spec": spec}


def _spec(job: TrainingJob, queue: str) -> Json:
    policy = job.policy.get("schedulingPolicy") or {}
    size = policy.get("minAvailable", job.size)
    spec = {
        "minMember": size,
        "queue": queue or policy.get("queue") or "default",
        "minResources": policy.get("minResources") or _min_resources(job, size),
    }
    return spec | ({"priorityClassName": name} if (name := policy.get("priorityClass")) else {})


def _min_resources(job: TrainingJob, size: int) -> dict[str, str]:
    """As in the operator, a container's limits count only if it has no requests at all."""
    total = Counter[str]()
    for role in job.roles:
        pods = min(role.replicas, size)
        size -= pods
        for container in (role.template.get("spec") or {}).get("containers") or ():
            resources = container.get("resources") or {}
            asked = amounts(resources.get("requests") or resources.get("limits"))
            total += Counter({name: amount * pods for name, amount in asked.items()})
    return {name: format_quantity(amount, name) for name, amount in total.items()}
