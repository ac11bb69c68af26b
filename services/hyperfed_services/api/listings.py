"""Lists the pods of jobs, which it asks the agents for, and the events in their records."""

import asyncio
import hashlib
import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import aclosing

import orjson

from hyperfed import selectors
from hyperfed.errors import InvalidError, UnavailableError
from hyperfed.jsontypes import Json
from hyperfed.registry import CLUSTER, JOBFLOW
from hyperfed.shortening import shortened
from hyperfed.v1 import listing_pb2 as pb
from hyperfed.v1 import listing_pb2_grpc as pb_grpc
from hyperfed.v1.inquiry_pb2 import PodListQuestion, Question
from hyperfed_hub.model.records import Event, Placement
from hyperfed_hub.model.text import timestamp
from hyperfed_services.access.roles import current_caller
from hyperfed_services.api.agent_proxy import AgentProxy
from hyperfed_services.bundles.records import missing_events
from hyperfed_services.controllers.flows.storage import latest_jobs
from hyperfed_services.rpc import Context
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.runtime.steps import Steps, in_slices
from hyperfed_services.store.format import Stored
from hyperfed_services.store.listers import Listers
from hyperfed_services.store.lookup import find, find_kind

MOST_PODS, MOST_EVENTS = 50_000, 20_000
_CLUSTERS_AT_ONCE = 32
_ANSWER_SECONDS = 15
"""For each part of an answer."""
_LONGEST_MESSAGE = 1024
_JOB_COST, _EVENT_COST = 5, 10


class Listings(pb_grpc.ListingServiceServicer):
    def __init__(self, listers: Listers, proxy: AgentProxy, clock: Clock) -> None:
        self._listers, self._proxy, self._clock = listers, proxy, clock

    def _candidates(self, choice: pb.JobChoice) -> Iterable[Stored]:
        listers = self._listers
        if not (choice.kind or choice.name):
            return list(listers.workloads.values())
        kind = find_kind(choice.kind, listers)
        if not kind.runs:
            raise InvalidError(f"a {kind.key} is no workload, so it has no pods and no events")
        if not choice.name:
            raise InvalidError(f"the name of the {kind.key} is missing")
        root = find(listers, kind, (choice.namespace or "default", choice.name))
        if kind is not JOBFLOW:
            return [root, *listers.tasks.get(root.uid, {}).values()]
        return latest_jobs(listers, root)

    def _jobs(self, choice: pb.JobChoice) -> Steps[list[tuple[Stored, Placement]]]:
        selector, caller, found = selectors.parse(choice.label_selector), current_caller(), []
        for job in self._candidates(choice):
            if (
                choice.namespace in ("", job.name[0])
                and caller.sees(job.kind, job.name)
                and selectors.matches(selector, job.object["metadata"].get("labels", {}))
                and (placement := self._listers.placements.get(job.uid))
            ):
                found.append((job, placement))
            yield _JOB_COST
        return found

    def _by_cluster(self, request: pb.ListPodsRequest) -> Steps[dict[str, dict[str, Stored]]]:
        """The jobs that may have pods in each cluster, by UID."""
        known, found = self._listers.catalog.clusters, defaultdict[str, dict[str, Stored]](dict)
        if request.cluster:
            find(self._listers, CLUSTER, ("", request.cluster))
        for job, placement in (yield from self._jobs(request.jobs)):
            children = placement.children.values()
            clusters = {c.cluster for c in children if c.issued or (c.end and not c.expired)}
            clusters |= {stone.cluster for stone in placement.tombstones if not stone.abandoned}
            for cluster in clusters:
                if cluster in known and request.cluster in ("", cluster):
                    found[cluster][job.uid] = job
            yield _JOB_COST
        return found

    async def ListPods(  # type: ignore[override]  # grpc.aio also takes writes to the context
        self, request: pb.ListPodsRequest, context: Context
    ) -> None:
        clusters = await in_slices(self._by_cluster(request))
        waiting, parts = iter(sorted(clusters)), asyncio.Queue[pb.ListPodsResponse | None](1)

        async def ask_in_turn() -> None:
            for cluster in waiting:
                await self._ask(cluster, clusters[cluster], request.pod, parts)
            await parts.put(None)

        left, busy = min(request.limit or MOST_PODS, MOST_PODS), _CLUSTERS_AT_ONCE
        async with asyncio.TaskGroup() as tasks:
            askers = [tasks.create_task(ask_in_turn(), name="pods") for _ in range(busy)]
            while busy and left >= 0:
                if (part := await parts.get()) is None:
                    busy -= 1
                    continue
                if (left := left - len(part.pods)) < 0:
                    del part.pods[left:]
                    part.truncated = True
                await context.write(part)
            for task in askers:
                task.cancel()

    async def _ask(
        self,
        cluster: str,
        jobs: dict[str, Stored],
        name: str,
        parts: asyncio.Queue[pb.ListPodsResponse | None],
    ) -> None:
        question = PodListQuestion(workload_uids=list(jobs)[-MOST_PODS:], pod=name[:254])
        try:
            async with aclosing(self._proxy.ask(cluster, Question(pod_list=question))) as answers:
                while True:
                    async with self._clock.timeout(_ANSWER_SECONDS):
                        answer = await anext(answers, None)
                    if answer is None:
                        break
                    part = pb.ListPodsResponse(cluster=cluster)
                    for pod in answer.pod_list.pods:
                        if job := jobs.get(pod.workload_uid):
                            title = f"{job.kind.key}/{job.name[1]}"
                            part.pods.add(namespace=job.name[0], job=title, object=pod.object)
                    await parts.put(part)
        except UnavailableError as error:
            await parts.put(pb.ListPodsResponse(cluster=cluster, gap=str(error)))
        except TimeoutError:
            late = f"the agent of {cluster} was silent for {_ANSWER_SECONDS} s"
            await parts.put(pb.ListPodsResponse(cluster=cluster, gap=late))
        if len(jobs) > MOST_PODS:
            await parts.put(pb.ListPodsResponse(cluster=cluster, truncated=True))

    async def ListEvents(
        self, request: pb.ListEventsRequest, context: Context
    ) -> pb.ListEventsResponse:
        return await in_slices(self._events(request))

    def _events(self, request: pb.ListEventsRequest) -> Steps[pb.ListEventsResponse]:
        limit, count = min(request.limit or MOST_EVENTS, MOST_EVENTS), 0
        latest: list[tuple[float, int, Event, Stored]] = []
        for job, placement in (yield from self._jobs(request.jobs)):
            for event in self._events_of(job, placement):
                if event.at >= request.since:
                    count += 1
                    push = heapq.heappushpop if count > limit else heapq.heappush
                    push(latest, (event.at, count, event, job))
            yield _JOB_COST + len(placement.events)
        response = pb.ListEventsResponse(truncated=count > limit)
        while latest:
            response.items.append(orjson.dumps(_event_json(*heapq.heappop(latest)[2:])))
            yield _EVENT_COST
        return response

    def _events_of(self, job: Stored, placement: Placement) -> Iterator[Event]:
        yield from placement.events
        yield from missing_events(self._listers, job.workload) if job.workload else ()


def _event_json(event: Event, job: Stored) -> Json:
    """It has the fields of Kubernetes' Event. Its name is the same at every read."""
    (namespace, name), time = job.name, timestamp(event.at)
    digest = hashlib.blake2b(repr((job.uid, event)).encode(), digest_size=8).hexdigest()
    kind = {field: job.object[field] for field in ("apiVersion", "kind")}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": f"{name}.{digest}", "namespace": namespace, "creationTimestamp": time},
        "involvedObject": kind | {"namespace": namespace, "name": name, "uid": job.uid},
        "job": f"{job.kind.key}/{name}",
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": shortened(event.message, _LONGEST_MESSAGE),
        "lastTimestamp": time,
    }
