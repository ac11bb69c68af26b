"""Checks the promises about hardware, from the members' pods and the truth about their nodes."""

from tests.simulation.hardware.needs import PARTITION_PODS
from tests.simulation.history import identity
from tests.simulation.oracle import Oracle, task_of
from tests.simulation.specs import QUOTA_GPUS
from tests.simulation.timeline import Violation


def held_pods(job):
    """Those that have a node, and haven't ended or been told to."""
    return [p for p in job.pods if p.node and not p.deleted and p.phase in ("Pending", "Running")]


def machine_of(pod):
    return pod.job.cluster.machines[pod.node]


class HardwareOracle(Oracle):
    def pod_bound(self, pod):
        """Only a binding can break these promises, since pods don't move and nodes don't change."""
        job, shape = pod.job, self._shape(pod.job)
        needs = shape.needs
        self._time.log(job.cluster.name, f"binds {pod.name} to {pod.node}")
        if needs.within:
            self._check_domain(pod, held_pods(job), needs.within, "child")
        if needs.partitioned:
            partition = pod.index // PARTITION_PODS
            together = [p for p in held_pods(job) if p.index // PARTITION_PODS == partition]
            self._check_domain(pod, together, "rack", "partition")
        if shape.totals:
            wanted = [gpu_type or "H100 A100" for gpu_type, _ in shape.totals]
            needs = needs._replace(gpu_types=tuple(" ".join(wanted).split()))
        if needs.gpu_types:
            self._check_type(pod, needs)
        if shape.queue == "team":
            self._check_quota(needs)

    def _shape(self, job):
        return self._history.issued_for[identity(job)].shape

    def _check_domain(self, pod, together, tier, what):
        domains = {getattr(machine_of(each), tier) for each in together}
        if len(domains) > 1:
            raise Violation(11, f"a {what} of {pod.job} is in the {tier}s {sorted(domains)}")
        if any(each.phase == "Running" for each in together):
            self._time.tally[f"check: a later pod joins the domain of its {what}"] += 1
        elif len(together) > 1:
            self._time.tally[f"check: a {what} starts in one domain"] += 1

    def _check_type(self, pod, needs):
        job, own = pod.job, machine_of(pod).gpu_type
        if not needs.accepts(own):
            raise Violation(12, f"{job} is on {own}, though it lists {needs.gpu_types}")
        for other in self._history.jobs[job.workload]:
            types = {machine_of(each).gpu_type for each in held_pods(other)}
            if types == {own} and other is not job:
                self._time.tally["check: a child joins the GPU type of its group"] += 1
            elif types - {own}:
                if not (why := other is not job and self._may_mix(job, other)):
                    raise Violation(12, f"{job} is on {own}, and {other} on {sorted(types)}")
                self._excuse(f"two GPU types, {why}", job)

    def _may_mix(self, *jobs):
        if any(identity(job) in self._history.condemned_at for job in jobs):
            return "one child being removed"
        if len({(self._shape(job).needs.gpu_types, self._shape(job).totals) for job in jobs}) > 1:
            return "a restore undid an edit of the list" if self._history.restored_at else None
        return None

    def _check_quota(self, needs):
        """What a restore made the hub forget, and what it has told to go, may come on top."""
        store, history, used = self._world.store, self._history, 0
        for uid, placement in store.placements.items():
            for child in placement.children.values():
                job = history.job_of(uid, child)
                if job and child.issued and self._shape(job).queue == "team":
                    if self._was_adopted(uid, child):
                        return
                    ordered = task_of(child)["replicas"]
                    used += sum(pod.gpus for pod in held_pods(job) if pod.index < ordered)
        if used > QUOTA_GPUS:
            raise Violation(2, f"pods have {used} GPUs from a quota of {QUOTA_GPUS}")
        if needs.claims:
            self._time.tally["check: a claimed GPU is within its quota"] += 1
