"""What a TFJob, PyTorchJob or MPIJob adds as a child: a `schedulingPolicy` and a PodGroup."""

from collections.abc import Iterator, Mapping, Sequence

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed.kinds.child import Quorum
from hyperfed.kinds.generic import GenericJob
from hyperfed.kinds.parts import Part, value_at
from hyperfed.kinds.paths import with_entries
from hyperfed.kinds.podgroups import KNOWN, GangScheduler
from hyperfed.kinds.podsets import Ref, total_requests

_POLICY = ("spec", "runPolicy", "schedulingPolicy")
_MARK = ("metadata", "annotations", marks.GANG_SCHEDULER)


class KubeflowJob(GenericJob):
    @property
    def _policy(self) -> Json:
        return value_at(self.manifest, _POLICY) or {}

    @property
    def queue(self) -> str:
        return self._policy.get("queue") or super().queue

    @property
    def priority_class(self) -> str:
        return self._policy.get("priorityClass") or super().priority_class

    @property
    def _member_queue(self) -> str:
        """A label may name a queue of the hub alone, which Volcano would wait for in vain."""
        named = value_at(self.metadata, ("annotations", "scheduling.volcano.sh/queue-name"))
        return self._policy.get("queue") or named or "default"

    @property
    def _named_schedulers(self) -> list[str]:
        return [*dict.fromkeys(filter(None, (p.get("schedulerName") for p in self.pod_specs())))]

    @property
    def scheduler(self) -> GangScheduler | None:
        mark = value_at(self.manifest, _MARK)
        return GangScheduler(*mark.split(" ", 1)) if mark else None

    def choose(self, offered: Sequence[GangScheduler]) -> GangScheduler | None:
        """The one that its pods name, or else the cluster's first."""
        usable, named = [s for s in offered if s.api_version in KNOWN], self._named_schedulers
        return min(usable, key=lambda s: s.scheduler_name not in named, default=None)

    def under(self, scheduler: GangScheduler) -> Json:
        return with_entries(self.manifest, _MARK[:-1], {_MARK[-1]: " ".join(scheduler)})

    def given_labels(self, name: str, part: Part) -> dict[str, str]:
        return {
            "training.kubeflow.org/job-name": name,
            "training.kubeflow.org/replica-type": part.name,
        }

    def gang_sizes(self) -> list[int]:
        # Such a launcher is created once the workers run, so they mustn't wait for it.
        late = self.spec.get("launcherCreationPolicy") == "WaitForWorkersReady"
        most = [0 if late and self.traits.deferred(self.spec, p) else p.pods for p in self.parts]
        if not (missing := self._policy.get("minAvailable")):
            return list(map(min, super().gang_sizes(), most))
        sizes = [0] * len(most)
        # Workers are what a job can best do without.
        for position, _ in sorted(enumerate(self.parts), key=lambda p: p[1].name == "worker"):
            sizes[position] = min(missing, most[position])
            missing -= sizes[position]
        return sizes

    def quorum(self) -> Quorum:
        pod_sets, minimum = super().quorum()
        given = self._policy.get("minAvailable")
        return Quorum(pod_sets, min(given or minimum, sum(pod_set.pods for pod_set in pod_sets)))

    def references(self) -> Iterator[Ref]:
        yield from super().references()
        if (scheduler := self.scheduler) and scheduler.volcano:
            yield Ref("Queue", "", self._member_queue)
            if name := self._policy.get("priorityClass"):
                yield Ref("PriorityClass", "", name)

    def departures(self) -> Iterator[str]:
        if scheduler := self.scheduler:
            yield from scheduler.departures(self._policy, self._named_schedulers)

    def pod_group(self) -> Json | None:
        if not (scheduler := self.scheduler):
            return None
        sizes = self.gang_sizes()
        gang = (s._replace(pods=n) for s, n in zip(self.pod_sets(""), sizes, strict=True))
        policy = self._policy | {"queue": self._member_queue}
        return scheduler.pod_group(policy, max(sum(sizes), 1), total_requests(gang))

    def launched(
        self, name: str, owner: str, hosts: Sequence[Sequence[str]], variables: Mapping[str, str]
    ) -> Json:
        result = super().launched(name, owner, hosts, variables)
        if not (scheduler := self.scheduler):
            return result
        for part in self.parts:
            if part.spec_at and part.metadata_at:
                field, entries = scheduler.membership(name, part.name)
                result = with_entries(result, (*part.metadata_at, field), entries)
                named = {"schedulerName": scheduler.scheduler_name}
                result = with_entries(result, part.spec_at, named)
        # An operator with its gang flag writes the PodGroup's spec anew, from this policy.
        spec = (self.pod_group() or {})["spec"]
        same = {field: spec[field] for field in ("minResources", "queue") if field in spec}
        return with_entries(result, _POLICY, same | {"minAvailable": spec["minMember"]})
