"""Finds the member's own reason why a job waits, and keeps the reported reason from flapping."""

from hyperfed.admission import PODS_CHANGED, PODS_REFUSED
from hyperfed_agent.core.cluster.dry_runs import DryRuns
from hyperfed_agent.core.model import Cause, Job, Sample, cause
from hyperfed_agent.core.pods.events import explain, refusal_below
from hyperfed_agent.core.requests import Action
from hyperfed_agent.core.state.child import Child, Wait
from hyperfed_agent.core.state.pod_index import JobPods
from hyperfed_agent.core.workqueue import Retry, WorkQueue

GRACE_SECONDS = 2
"""The delay before the first look. Healthy jobs also wait briefly, and get warnings meanwhile."""

_SLOWEST_POLL_SECONDS = 60
_SILENT_POLLS = 3
"""After this many polls (about 16 s), a webhook's refusal of a dry run counts without an Event."""
_IGNORED = Cause("NoStatus", "the cluster's job controller hasn't taken it up")


def reconcile(workqueue: WorkQueue, dry_runs: DryRuns, child: Child, job_pods: JobPods) -> None:
    job, samples = child.job, child.order.pods if child.order and not child.had_gang else ()
    if samples and job_pods.pods and len(job_pods.pods) - job_pods.unbound >= _gang(samples):
        child.had_gang, samples = True, ()
    if not job or not (lack := _lack(job, job_pods, samples)):
        child.wait = None
        return
    if not child.wait or child.wait.lack != lack:
        child.wait = Wait(lack, Retry(due=workqueue.now + GRACE_SECONDS))
    wait = child.wait
    if workqueue.reached(child.key, wait.polls.due):
        first = not wait.polls.failures
        action = _poll(workqueue, dry_runs, job, job_pods, wait, samples)
        workqueue.start_reading(child.key, action, urgent=first)


def _gang(samples: tuple[Sample, ...]) -> int:
    return sum(sample.gang_size for sample in samples)


def _lack(job: Job, job_pods: JobPods, samples: tuple[Sample, ...]) -> str:
    if job.ending or job.deleted_at:
        return ""
    if job_pods.unbound:
        return "nodes"
    # A job of which a quota has let half be created may call itself running.
    wanted = job.replicas if job.waiting else min(_gang(samples), job.replicas)
    return "pods" if len(job_pods.pods) < wanted else ""


def _by_admission(
    dry_runs: DryRuns,
    job: Job,
    job_pods: JobPods,
    samples: tuple[Sample, ...],
    *,
    unexplained: bool,
) -> Action[Cause | None]:
    pods = len(job_pods.pods)
    short = pods < min(_gang(samples), job.replicas)
    verdict, objection = yield from dry_runs.explain(samples, short=short, none=not pods)
    words = ""
    if verdict and verdict.reason != PODS_CHANGED:
        words = verdict.message
    elif objection:
        words = (yield from refusal_below(job)) or (objection if unexplained and not pods else "")
    # Pods that have come meanwhile may be what has used the quota up.
    if words and len(job_pods.pods) == pods:
        return cause(PODS_REFUSED, words)
    return Cause(*verdict[1:]) if verdict and not words else None


def _poll(
    workqueue: WorkQueue,
    dry_runs: DryRuns,
    job: Job,
    job_pods: JobPods,
    wait: Wait,
    samples: tuple[Sample, ...],
) -> Action[None]:
    causes = yield from explain(job, len(job_pods.pods) < job.replicas)
    unexplained = not causes and wait.polls.failures >= _SILENT_POLLS
    found = yield from _by_admission(dry_runs, job, job_pods, samples, unexplained=unexplained)
    if wait.cause and wait.cause.reason in (PODS_REFUSED, PODS_CHANGED):
        wait.cause = None
    if (
        found
        and found.reason == PODS_CHANGED
        and (said := causes or [*job_pods.unscheduled.values()])
    ):
        found = cause(PODS_CHANGED, f"{said[0].message}; {found.message}")
    causes = [found] if found else causes
    wait.polls.later(workqueue.now, GRACE_SECONDS, _SLOWEST_POLL_SECONDS)
    if causes is None and wait.cause:
        return
    causes = causes or list(job_pods.unscheduled.values())
    if causes and wait.cause not in causes:
        wait.cause = causes[0]
    elif not causes and not job.phase and wait.polls.failures > 2:
        wait.cause = _IGNORED
    elif job.phase and wait.cause == _IGNORED:
        wait.cause = None
