"""Finds a job's faulty pods, and picks the one that its report names."""

from collections.abc import Container

from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core.model import Cause, Pod
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import Roster
from hyperfed_agent.core.state.pod_index import Brood

# The kubelet alternates between these for as long as a pull fails.
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff")


class Health:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._agenda = roster.agenda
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
            for child in self._roster.on_node(node.name):
                self._agenda.touch(child.key)
        if new:
            self._deleted.discard(node.name)
            return
        # Pods outlast their node for a while, and are no better for its deletion.
        self._deleted.add(node.name)
        for name in [name for name in self._deleted if not self._roster.broods.on_node(name)]:
            self._deleted.remove(name)
            del self._down[name]

    def reconcile(self, child: Child, brood: Brood) -> None:
        faults: dict[str, Cause] = {}
        for node in brood.bound if self._down else ():
            for name in brood.bound[node] if node in self._down else ():
                faults[name] = Cause("NodeNotReady", f"pod {name}: its node {node} isn't ready")
        for name, pod in brood.suspects.items():
            unproven = self._unproven(child, brood, pod)
            if why := pod.fault or unproven:
                faults.setdefault(name, why)
        faulty = [brood.pods[name] for name in faults]
        child.faulty = [pod.task for pod in faulty]
        child.not_ready = [pod.task for pod in faulty if pod.state == "running"]
        if not child.blame or not _still_holds(child.blame[1], faults.get(child.blame[0])):
            child.blame = min(faults.items(), default=None)

    def _unproven(self, child: Child, brood: Brood, pod: Pod) -> Cause | None:
        now, why = self._agenda.now, None
        for probation in pod.probations:
            runs = brood.runs.setdefault(pod.name, {})
            if probation.run not in runs:
                # Only the node's clock can tell the age of a run that is older than our watch.
                # Otherwise each start of an agent would make a long-recovered pod faulty.
                stamp = probation.started if pod.name in brood.inherited else None
                runs[probation.run] = now if stamp is None else min(now, stamp)
            if not self._agenda.reached(child.key, runs[probation.run] + probation.seconds):
                why = why or probation.cause
        brood.inherited.discard(pod.name)
        return why


def _still_holds(known: Cause, found: Cause | None) -> bool:
    same = _PULL_FAILURES if known.reason in _PULL_FAILURES else (known.reason,)
    return found is not None and found.reason in same
