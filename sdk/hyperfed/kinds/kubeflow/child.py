"""Applies the `schedulingPolicy` of a TFJob, PyTorchJob or MPIJob to its gang and its PodGroup."""

from collections.abc import Mapping, Sequence

from hyperfed.jsontypes import Json
from hyperfed.kinds.child import Quorum
from hyperfed.kinds.parts import value_at
from hyperfed.kinds.paths import with_entries
from hyperfed.kinds.podgroup_job import PodGroupJob

_POLICY = ("spec", "runPolicy", "schedulingPolicy")


class KubeflowJob(PodGroupJob):
    @property
    def scheduling_policy(self) -> Json:
        return value_at(self.manifest, _POLICY) or {}

    def gang_sizes(self) -> list[int]:
        # Such a launcher is created once the workers run, so they mustn't wait for it.
        late = self.spec.get("launcherCreationPolicy") == "WaitForWorkersReady"
        most = [0 if late and self.adapter.deferred(self.spec, p) else p.pods for p in self.parts]
        if not (missing := self.scheduling_policy.get("minAvailable")):
            return list(map(min, super().gang_sizes(), most))
        sizes = [0] * len(most)
        # Workers are what a job can best do without.
        for position, _ in sorted(enumerate(self.parts), key=lambda p: p[1].name == "worker"):
            sizes[position] = min(missing, most[position])
            missing -= sizes[position]
        return sizes

    def quorum(self) -> Quorum:
        pod_sets, minimum = super().quorum()
        given = self.scheduling_policy.get("minAvailable")
        return Quorum(pod_sets, min(given or minimum, sum(pod_set.pods for pod_set in pod_sets)))

    def launched(
        self, name: str, owner: str, hosts: Sequence[Sequence[str]], variables: Mapping[str, str]
    ) -> Json:
        result = super().launched(name, owner, hosts, variables)
        if not (group := self.pod_group()):
            return result
        # An operator with its gang flag writes the PodGroup's spec anew, from this policy.
        spec = group["spec"]
        same = {field: spec[field] for field in ("minResources", "queue") if field in spec}
        return with_entries(result, _POLICY, same | {"minAvailable": spec["minMember"]})
