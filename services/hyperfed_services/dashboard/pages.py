"""Builds the data of each dashboard page, limited to what the caller may see."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict

import orjson
import yaml

from hyperfed import marks
from hyperfed.errors import InvalidError
from hyperfed.jsontypes import Json
from hyperfed.registry import CLUSTER, QUEUE, Kind
from hyperfed.v1 import dashboard_pb2 as pb
from hyperfed.v1.logs_pb2 import FailuresRequest
from hyperfed.v1.tree_pb2 import TreeRequest
from hyperfed_hub.model.history import all_runs
from hyperfed_services.access.roles import Caller, Role
from hyperfed_services.api.trees import Trees
from hyperfed_services.api.views import Views, event_json
from hyperfed_services.controllers.flows.cache import FlowCache
from hyperfed_services.dashboard import rows
from hyperfed_services.dashboard.hardware import FleetGpus, Hardware
from hyperfed_services.dashboard.index import Facet, Index, window
from hyperfed_services.logs.service import Logs
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store.format import Stored
from hyperfed_services.store.listers import Listers
from hyperfed_services.store.lookup import find, find_kind

PAGE_SIZE = 50
_LONGEST_WAITING = 5
_MOST_WORDS = 16
_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


def _visible(tally: Counter[Facet], caller: Caller) -> dict[Facet, int]:
    return {f: count for f, count in tally.items() if caller.allows(Role.VIEWER, f.namespace)}


def _running(facets: dict[Facet, int]) -> Counter[str]:
    """The running workloads, by cluster."""
    running = Counter[str]()
    for facet, count in facets.items():
        if facet.phase == "Running":
            running.update(dict.fromkeys(facet.clusters, count))
    return running


def _words(search: str) -> list[str]:
    if len(words := search.lower().split()) > _MOST_WORDS:
        raise InvalidError(f"a search takes at most {_MOST_WORDS} words")
    return words


class Pages:
    def __init__(
        self,
        listers: Listers,
        views: Views,
        flows: FlowCache,
        trees: Trees,
        logs: Logs,
        hardware: Hardware,
        clock: Clock,
    ) -> None:
        self._listers, self._views, self._flows, self._trees = listers, views, flows, trees
        self._logs, self._hardware, self._index = logs, hardware, Index(listers, flows, clock)

    async def _rows(self, chosen: Sequence[Stored]) -> list[Json]:
        details, placements = await self._views.describe(chosen), self._listers.placements
        return [
            rows.workload_row(stored, self._views.full(stored, details), placements.get(stored.uid))
            for stored in chosen
        ]

    async def fleet(self, caller: Caller, request: pb.ShowFleetRequest) -> Json:
        entries, tally = await self._index.matching(())
        facets = _visible(tally, caller)
        phases = Counter[str]()
        by_queue: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for facet, count in facets.items():
            phases[facet.phase] += count
            if facet.queue:
                by_queue[facet.queue][facet.phase] += count
        pending = {facet for facet in facets if facet.phase == "Pending"}
        size = min(phases["Pending"], _LONGEST_WAITING)
        waiting = await self._rows(window(entries[::-1], pending.__contains__, 0, size))
        queues = await self._described(self._seen(QUEUE, caller))
        if by_queue.keys() - queues.keys():
            queues |= {name: obj for (_, name), obj in (await self._views.default_queue()).items()}
        return {
            "phases": phases,
            "waiting": waiting,
            **await self._clusters(caller, request, _running(facets)),
            "queues": [
                rows.queue_row(name, queues.get(name), by_queue[name])
                for name in sorted({*queues, *by_queue})
            ],
        }

    async def _clusters(
        self, caller: Caller, request: pb.ShowFleetRequest, running: Counter[str]
    ) -> Json:
        """Only the clusters that are listed have their statuses computed."""
        words, seen = _words(request.search), self._seen(CLUSTER, caller)
        counted, trouble = await self._hardware.gpus() if seen else (None, "")
        by_type, gpus = counted or FleetGpus([], {})
        found = [s for s in seen if _is_wanted(s, words, request.gpu_type, gpus.get(s.name[1], ()))]
        listed = await self._described(found[: request.limit or None])
        statuses = {**self._listers.summaries, **{n: obj["status"] for n, obj in listed.items()}}
        ready = sum(statuses.get(s.name[1], {}).get("phase") == "Ready" for s in seen)
        return {
            "clusters": [
                rows.cluster_row(obj, running[name]) | {"gpus": gpus.get(name, [])}
                for name, obj in listed.items()
            ],
            "clusterCounts": {"total": len(seen), "ready": ready, "found": len(found)},
            "gpus": None if trouble and not counted else by_type,
            "trouble": trouble,
        }

    async def cluster(self, caller: Caller, name: str) -> Json:
        obj = (await self._described([find(self._listers, CLUSTER, ("", name))]))[name]
        network, trouble = await self._hardware.network(name)
        await self._index.refresh()
        running = _running(_visible(self._index.tally, caller))[name]
        return rows.cluster_row(obj, running) | {"network": network, "trouble": trouble}

    def _seen(self, kind: Kind, caller: Caller) -> list[Stored]:
        table = self._listers.objects[kind]
        return [table[name] for name in sorted(table) if caller.sees(kind, name)]

    async def _described(self, chosen: Sequence[Stored]) -> dict[str, Json]:
        details = await self._views.describe(chosen)
        return {stored.name[1]: self._views.full(stored, details) for stored in chosen}

    async def workloads(self, caller: Caller, request: pb.ShowWorkloadsRequest) -> Json:
        entries, tally = await self._index.matching(_words(request.search))
        phases, wanted = Counter[str](), set[Facet]()
        for facet, count in _visible(tally, caller).items():
            if _passes(facet, request):
                phases[facet.phase] += count
                if request.phase in ("", facet.phase):
                    wanted.add(facet)
        total = sum(tally[facet] for facet in wanted)
        last = max(-(-total // PAGE_SIZE), 1)
        page = min(request.page or 1, last)
        start = (page - 1) * PAGE_SIZE
        chosen = window(entries, wanted.__contains__, start, min(PAGE_SIZE, total - start))
        known = _visible(self._index.tally, caller)
        return {
            "rows": await self._rows(chosen),
            "first": start + 1,
            "total": total,
            "page": page,
            "pages": last,
            "phases": phases,
            "choices": {
                "namespace": sorted({facet.namespace for facet in known}),
                "kind": sorted({facet.kind for facet in known}),
                "queue": sorted({facet.queue for facet in known} - {""}),
                "cluster": sorted({name for facet in known for name in facet.clusters}),
            },
        }

    async def workload(self, request: pb.ShowWorkloadRequest) -> Json:
        listers = self._listers
        kind, name = (
            find_kind(request.kind, listers),
            (request.namespace or "default", request.name),
        )
        if not kind.runs:
            raise InvalidError(f"a {kind.key} is no workload, so it has no page")
        view: Json = {}
        target: Json = {"kind": request.kind, "namespace": name[0], "name": name[1]}
        if request.tree:
            asked = TreeRequest(**target, pods=request.pods)
            view["tree"] = orjson.Fragment(await self._trees.as_json(asked))
        details = await self._views.describe([find(listers, kind, name)])
        stored = find(listers, kind, name)
        obj, placement = self._views.full(stored, details), listers.placements.get(stored.uid)
        if request.manifest:
            view["manifest"] = _manifest(stored.object)
        if request.tree and (failures := self._logs.failures(FailuresRequest(**target))):
            view["failure"] = rows.failure_row(failures[0])
        flow = self._flows.flow_of(stored.uid)
        return (view | rows.workload_row(stored, obj, placement)) | {
            "labels": obj["metadata"].get("labels", {}),
            "flow": flow and flow.name[1],
            "status": obj["status"],
            "runs": [asdict(run) for run in all_runs(placement)] if placement else [],
            "stepEvents": self._step_events(stored),
        }

    def _step_events(self, flow: Stored) -> list[Json]:
        """A flow has no events of its own, so it shows the latest of its steps' workloads."""
        events = [
            (event, step)
            for step, record in self._flows.records.get(flow.uid, {}).items()
            if record.latest and (placement := self._listers.placements.get(record.latest.uid))
            for event in placement.events
        ]
        events.sort(key=lambda pair: pair[0].at)
        return [event_json(event) | {"step": step} for event, step in events[-PAGE_SIZE:]]


def _is_wanted(cluster: Stored, words: Sequence[str], gpu_type: str, gpus: Iterable[Json]) -> bool:
    text = f"{cluster.name[1]} {cluster.object.get('spec', {}).get('region', '')}".lower()
    typed = not gpu_type or any(count["name"] == gpu_type for count in gpus)
    return typed and all(word in text for word in words)


def _passes(facet: Facet, request: pb.ShowWorkloadsRequest) -> bool:
    return (
        request.namespace in ("", facet.namespace)
        and request.kind in ("", facet.kind)
        and request.queue in ("", facet.queue)
        and request.cluster in ("", *facet.clusters)
    )


def _manifest(obj: Json) -> str:
    metadata = dict(obj["metadata"])
    notes = metadata.pop("annotations", {})
    if shown := {key: text for key, text in notes.items() if key != marks.OUTLINE}:
        metadata["annotations"] = shown
    return yaml.dump(obj | {"metadata": metadata}, Dumper=_DUMPER, sort_keys=False, width=1000)
