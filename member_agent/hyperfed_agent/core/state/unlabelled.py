"""Matches pods that lack our owner label with their job, through their controller reference.

A user-defined kind's template may have no place for the label.
"""

from hyperfed.queries import NeedsJqError
from hyperfed_agent.core.kinds import generic
from hyperfed_agent.core.model import Job, Pod
from hyperfed_agent.core.state.child import Child


class UnlabelledPods:
    def __init__(self) -> None:
        self._orphans: dict[str, dict[str, Pod]] = {}
        """Pods seen before their job, by their controller's UID and then by their own."""
        self._adopted: dict[str, Pod] = {}
        self._task_lookups: list[tuple[Job, Pod]] = []

    def changed(
        self, old: Pod | None, new: Pod | None, parent: Child | None
    ) -> tuple[Pod | None, Pod | None]:
        """The same change, with owner and task filled in. `parent` controls `new`."""
        known = None
        if old and old.raw_metadata:
            known = self._adopted.pop(old.uid, None)
            if not known:
                del self._orphans[old.parent_uid][old.uid]
                if not self._orphans[old.parent_uid]:
                    del self._orphans[old.parent_uid]
            old = known
        if not (new and new.raw_metadata):
            return old, new
        if known and (known.parent_uid, known.raw_metadata) == (new.parent_uid, new.raw_metadata):
            new = self._adopted[new.uid] = new._replace(owner=known.owner, task=known.task)
        elif parent and parent.job:
            new = self._adopt(parent, new._replace(task=known.task) if known else new)
        else:
            self._orphans.setdefault(new.parent_uid, {})[new.uid] = new
        return old, new

    def adopt_all(self, child: Child) -> list[Pod]:
        pods = self._orphans.pop(child.record.uid, {})
        return [self._adopt(child, pod) for pod in pods.values()]

    def take_task_lookups(self) -> list[tuple[Job, Pod]]:
        """The pods whose task only jq can find. Until `set_task`, they count for no task."""
        taken, self._task_lookups = self._task_lookups, []
        return taken

    def set_task(self, pod: Pod, task: str) -> tuple[Pod, Pod] | None:
        """Set a pod's task. Returns the old and the new pod, or None if it has gone or changed."""
        old = self._adopted.get(pod.uid)
        if not old or old.raw_metadata != pod.raw_metadata or old.task == task:
            return None
        new = self._adopted[pod.uid] = old._replace(task=task)
        return old, new

    def _adopt(self, child: Child, pod: Pod) -> Pod:
        task, pod = "", pod._replace(owner=child.owner)
        if job := child.job:
            try:
                task = generic.part_for(job, pod, wait=False)
            except NeedsJqError:
                task = pod.task
                self._task_lookups.append((job, pod))
        counted = self._adopted[pod.uid] = pod._replace(task=task)
        return counted
