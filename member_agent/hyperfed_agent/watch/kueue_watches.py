"""Watches Kueue's objects while the member serves them, in the newest version that both know."""

from functools import partial
from typing import Any

from hyperfed.kube import Informer
from hyperfed.kueue import fixtures
from hyperfed_agent.core.cluster.kueue_queues import read_namespace, read_object
from hyperfed_agent.core.cluster.kueue_workloads import read_workload
from hyperfed_agent.core.model import Ref
from hyperfed_agent.core.resources import NAMESPACE
from hyperfed_agent.watch.api_group import ApiGroupWatches, Handlers, served_versions

_VERSIONS = (f"{fixtures.GROUP}/v1beta2", f"{fixtures.GROUP}/v1beta1")
_WORKLOAD = "Workload"


class KueueWatches(ApiGroupWatches):
    async def _served_kinds(self) -> list[Ref]:
        served = await served_versions(self._client, fixtures.GROUP)
        if not (version := next((each for each in _VERSIONS if each in served), "")):
            return []
        return [NAMESPACE, *(Ref(version, kind) for kind in (_WORKLOAD, *fixtures.OBJECTS))]

    def _handlers(self, kind: Ref) -> Handlers:
        core = self._driver.core
        if kind == NAMESPACE:
            return read_namespace, core.kueue_queues.namespace_changed
        if kind.kind == _WORKLOAD:
            return read_workload, core.kueue_workloads.changed
        return partial(read_object, kind), core.kueue_queues.object_changed

    def _report(self, failed: Informer[Any] | None, *, listed: bool) -> None:
        trouble = "" if listed else "its agent has yet to read the queues"
        if failed:
            advice = "; upgrade the agent's chart" if failed.forbidden else ""
            trouble = f"its agent can't read {failed.path}: {failed.trouble}{advice}"
        self._driver.core.kueue_queues.installed(trouble if self._informers else None)
