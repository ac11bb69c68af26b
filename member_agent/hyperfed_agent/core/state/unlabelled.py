"""Pods of a user's kind whose template had no place for our label. Their controller tells."""

from hyperfed.queries import NeedsJqError
from hyperfed_agent.core.kinds import generic
from hyperfed_agent.core.model import Job, Pod
from hyperfed_agent.core.state.child import Child


class Foundlings:
    def __init__(self) -> None:
        self._unclaimed: dict[str, dict[str, Pod]] = {}
        """By their controller's UID, then by their own. A pod may be seen before its job is."""
        self._claimed: dict[str, Pod] = {}
        self._unsorted: list[tuple[Job, Pod]] = []

    def changed(
        self, old: Pod | None, new: Pod | None, parent: Child | None
    ) -> tuple[Pod | None, Pod | None]:
        """The same change, with owner and task filled in. `parent` controls `new`."""
        known = None
        if old and old.looks:
            known = self._claimed.pop(old.uid, None)
            if not known:
                del self._unclaimed[old.parent_uid][old.uid]
                if not self._unclaimed[old.parent_uid]:
                    del self._unclaimed[old.parent_uid]
            old = known
        if not (new and new.looks):
            return old, new
        if known and (known.parent_uid, known.looks) == (new.parent_uid, new.looks):
            new = self._claimed[new.uid] = new._replace(owner=known.owner, task=known.task)
        elif parent and parent.job:
            new = self._claim(parent, new._replace(task=known.task) if known else new)
        else:
            self._unclaimed.setdefault(new.parent_uid, {})[new.uid] = new
        return old, new

    def claim_all(self, child: Child) -> list[Pod]:
        pods = self._unclaimed.pop(child.record.uid, {})
        return [self._claim(child, pod) for pod in pods.values()]

    def take_unsorted(self) -> list[tuple[Job, Pod]]:
        """The pods whose task only jq can tell. Until `sort`, they count for their job alone."""
        taken, self._unsorted = self._unsorted, []
        return taken

    def sort(self, pod: Pod, task: str) -> tuple[Pod, Pod] | None:
        """The change that this makes, unless the pod has gone or looks different by now."""
        old = self._claimed.get(pod.uid)
        if not old or old.looks != pod.looks or old.task == task:
            return None
        new = self._claimed[pod.uid] = old._replace(task=task)
        return old, new

    def _claim(self, child: Child, pod: Pod) -> Pod:
        task, pod = "", pod._replace(owner=child.owner)
        if job := child.job:
            try:
                task = generic.part_for(job, pod, wait=False)
            except NeedsJqError:
                task = pod.task
                self._unsorted.append((job, pod))
        claimed = self._claimed[pod.uid] = pod._replace(task=task)
        return claimed
