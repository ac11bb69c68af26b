"""Finds a job's faulty pods, and picks the one that its report names."""

from collections.abc import Container, Mapping

from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core.model import Cause, Pod
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import AttemptIndex
from hyperfed_agent.core.state.pod_index import JobPods

# The kubelet alternates between these for as long as a pull fails.
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff")


class Health:
    def __init__(self, index: AttemptIndex) -> None:
        self._index = index
        self._workqueue = index.workqueue
        self._down: dict[str, None] = {}
        self._deleted: set[str] = set()

    @property
    def dead_nodes(self) -> Container[str]:
        return self._down

    def node_changed(self, old: pb.Node | None, new: pb.Node | None) -> None:
        if not (node := new or old):
            return
        if (node.name in self._down) == bool(new and new.ready):
            if node.name in self._down:
                del self._down[node.name]
            else:
                self._down[node.name] = None
            for child in self._index.on_node(node.name):
                self._workqueue.touch(child.key)
        if new:
            self._deleted.discard(node.name)
            return
        # Pods outlast their node for a while, and are no better for its deletion.
        self._deleted.add(node.name)
        for name in [name for name in self._deleted if not self._index.pod_index.on_node(name)]:
            self._deleted.remove(name)
            del self._down[name]

    def reconcile(self, child: Child, job_pods: JobPods, known: Mapping[str, Cause]) -> None:
        """`known` has the faults that the pods' own states don't show."""
        faults = dict(known)
        for node in job_pods.bound if self._down else ():
            for name in job_pods.bound[node] if node in self._down else ():
                faults[name] = Cause("NodeNotReady", f"pod {name}: its node {node} isn't ready")
        for name, pod in job_pods.unhealthy.items():
            unstable = self._unstable(child, job_pods, pod)
            if why := pod.fault or unstable:
                faults.setdefault(name, why)
        faulty = [job_pods.pods[name] for name in faults]
        child.faulty = [pod.task for pod in faulty]
        child.not_ready = [pod.task for pod in faulty if pod.state == "running"]
        if not child.named_fault or not _still_holds(
            child.named_fault[1], faults.get(child.named_fault[0])
        ):
            child.named_fault = min(faults.items(), default=None)

    def _unstable(self, child: Child, job_pods: JobPods, pod: Pod) -> Cause | None:
        now, why = self._workqueue.now, None
        for restart in pod.recent_restarts:
            runs = job_pods.runs.setdefault(pod.name, {})
            if restart.run not in runs:
                # Only the node's clock can tell the age of a run that is older than our watch.
                # Otherwise each start of an agent would make a long-recovered pod faulty.
                stamp = restart.started if pod.name in job_pods.inherited else None
                runs[restart.run] = now if stamp is None else min(now, stamp)
            if not self._workqueue.reached(child.key, runs[restart.run] + restart.seconds):
                why = why or restart.cause
        job_pods.inherited.discard(pod.name)
        return why


def _still_holds(known: Cause, found: Cause | None) -> bool:
    same = _PULL_FAILURES if known.reason in _PULL_FAILURES else (known.reason,)
    return found is not None and found.reason in same
