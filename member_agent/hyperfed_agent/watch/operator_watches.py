"""Watches what TrainJobs and RayJobs refer to, in a member that serves those kinds.

Each kind of job also gets one fixture that stands for its CRD. That tells the hub that the list is
complete, or why there is none.
"""

from collections.abc import Callable, Container
from typing import Any

from hyperfed import registry
from hyperfed.jsontypes import Json
from hyperfed.kinds.ray.adapter import RAYCLUSTER_CRD
from hyperfed.kinds.trainjob.runtimes import RUNTIME_KINDS, TRAINJOB_CRD
from hyperfed.kube import Informer, KubeClient
from hyperfed_agent.core.cluster import operator_objects
from hyperfed_agent.core.model import ObjectInfo, Ref
from hyperfed_agent.driver import Driver
from hyperfed_agent.paths import path_of
from hyperfed_agent.watch.dependency_watches import DependencyWatches

_TRAINJOB, _RAYJOB, _RAYCLUSTER = (
    Ref(kind.api_version, kind.name)
    for kind in (registry.TRAINJOB, registry.RAYJOB, registry.RAYCLUSTER)
)
_CRDS = {
    _TRAINJOB: Ref("apiextensions.k8s.io/v1", *TRAINJOB_CRD),
    _RAYJOB: Ref("apiextensions.k8s.io/v1", *RAYCLUSTER_CRD),
}


class OperatorWatches:
    """A failure here doesn't make the cluster unready. Only the jobs that need the objects wait."""

    def __init__(self, client: KubeClient, driver: Driver, on_status: Callable[[], None]) -> None:
        self._client, self._driver, self._on_status = client, driver, on_status
        allowance = driver.core.allowance
        kinds = (kind for kind in _CRDS if not allowance.kind_refusal(kind.api_version, kind.kind))
        self._watches = DependencyWatches(kinds, self._informers_for)
        self._informers: dict[Ref, list[Informer[Any]]] = {}
        self._contents = {_TRAINJOB: "", _RAYJOB: "{}"}
        self._listed = False

    def follow(self, served: Container[Ref]) -> None:
        self._watches.follow(served)

    def listed(self) -> bool:
        """Whether the first lists are over. Call it once discovery has had its first round."""
        every = (each for informers in self._informers.values() for each in informers)
        self._listed = self._listed or all(each.synced.is_set() or each.trouble for each in every)
        return self._listed

    async def run(self) -> None:
        await self._watches.run()

    def _informers_for(self, job: Ref) -> list[Informer[Any]]:
        def status() -> None:
            self._report_crd(job)
            self._on_status()

        if job == _RAYJOB:
            found = [self._informer(_RAYCLUSTER, operator_objects.read_ray_cluster, status)]
        else:
            kinds = (Ref(job.api_version, name) for name in RUNTIME_KINDS)
            found = [self._informer(kind, operator_objects.read_runtime, status) for kind in kinds]
            found.append(
                Informer(
                    self._client,
                    path_of(_CRDS[job].type),
                    self._release_changed,
                    slim=operator_objects.read_release,
                    params={"fieldSelector": f"metadata.name={TRAINJOB_CRD.name}"},
                    on_status=status,
                )
            )
        self._informers[job] = found
        self._report_crd(job)
        return found

    def _informer(
        self,
        kind: Ref,
        read: Callable[[str, Ref, Json], ObjectInfo | None],
        on_status: Callable[[], None],
    ) -> Informer[Any]:
        core = self._driver.core

        def slim(obj: Json) -> ObjectInfo | None:
            namespace = obj["metadata"].get("namespace")
            hidden = namespace and core.allowance.namespace_refusal(namespace)
            return None if hidden else read(core.cluster, kind, obj)

        def changed(old: ObjectInfo | None, new: ObjectInfo | None) -> None:
            if info := new or old:
                core.fixture_changed(info.ref, new)
                self._driver.wake()

        return Informer(self._client, path_of(kind), changed, slim=slim, on_status=on_status)

    def _release_changed(self, _: str | None, release: str | None) -> None:
        self._contents[_TRAINJOB] = release or ""
        self._report_crd(_TRAINJOB)
        self._driver.wake()

    def _report_crd(self, job: Ref) -> None:
        obstacle = _obstacle(self._informers[job])
        if not (obstacle or self._contents[job]):
            obstacle = "its TrainJob CRD has the fields of no release of Kubeflow Trainer"
        content = "" if obstacle else self._contents[job]
        info = ObjectInfo(_CRDS[job], "", False, "", False, obstacle, content=content)
        self._driver.core.fixture_changed(info.ref, info)


def _obstacle(informers: list[Informer[Any]]) -> str:
    for informer in informers:
        plural = informer.path.rpartition("/")[2]
        if informer.trouble and informer.forbidden:
            return f"its agent may not list and watch {plural}; upgrade the agent's chart"
        if not informer.synced.is_set():
            return f"its agent has yet to list the {plural}"
    return ""
