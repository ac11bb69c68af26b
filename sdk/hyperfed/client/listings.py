"""Gives the client its methods that list the pods and the events of jobs."""

import time
from contextlib import aclosing
from datetime import datetime

import orjson

from hyperfed import errors
from hyperfed.client.retries import RECONNECT_SECONDS, Caller, whole_number
from hyperfed.listings import EventList, JobEvent, Pod, PodList
from hyperfed.resources import Resource
from hyperfed.v1 import listing_pb2 as pb

LISTED = 5000


class ListingCalls(Caller):
    async def pods(
        self,
        job: Resource | str | None = None,
        *,
        namespace: str | None = None,
        all_namespaces: bool = False,
        selector: str = "",
        cluster: str = "",
        name: str = "",
        limit: int = LISTED,
    ) -> PodList:
        """List the pods of a namespace's jobs, or of `job`, which may be a flow or an array.

        `selector` is for the jobs' labels, and `name` is a pod's. A cluster that doesn't answer is
        named in the result's `missing`. A `limit` of 0 means the hub's, which is 50,000.
        """
        jobs = self._jobs(job, namespace, all_namespaces, selector)
        limit = whole_number(limit, "limit")
        request = pb.ListPodsRequest(jobs=jobs, cluster=cluster, pod=name, limit=limit)
        started = time.monotonic()
        while True:
            try:
                return await self._read_pods(request)
            except errors.RateLimitedError as error:
                await self._wait_for_rate_limit(error, started)
            except errors.UnavailableError:
                if time.monotonic() - started > min(self._timeout, RECONNECT_SECONDS):
                    raise
                await self._connection.pause()

    async def _read_pods(self, request: pb.ListPodsRequest) -> PodList:
        pods, missing, truncated = list[Pod](), dict[str, str](), False
        async with aclosing(self._connection.stream("ListPods", request, self._timeout)) as parts:
            async for part in parts:
                truncated |= part.truncated
                if part.gap:
                    missing[part.cluster] = part.gap
                try:
                    pods += [_pod(listed, part.cluster) for listed in part.pods]
                except (AttributeError, LookupError, TypeError, ValueError):
                    missing[part.cluster] = f"the agent of {part.cluster} sent a faulty pod"
        pods.sort(key=lambda pod: (pod.namespace, str(pod.name), pod.cluster))
        return PodList(pods, missing, truncated)

    async def events(
        self,
        job: Resource | str | None = None,
        *,
        namespace: str | None = None,
        all_namespaces: bool = False,
        selector: str = "",
        since: datetime | None = None,
        limit: int = LISTED,
    ) -> EventList:
        """List the latest events of a namespace's jobs, or of `job`, the earliest first.

        `selector` is for the jobs' labels. A `limit` of 0 means the hub's, which is 20,000.
        """
        request = pb.ListEventsRequest(
            jobs=self._jobs(job, namespace, all_namespaces, selector),
            limit=whole_number(limit, "limit"),
            since=since.timestamp() if since else 0,
        )
        response = await self._call("ListEvents", request)
        events = [JobEvent.of(orjson.loads(item)) for item in response.items]
        return EventList(events, response.truncated)

    def _jobs(
        self, job: Resource | str | None, namespace: str | None, everywhere: bool, selector: str
    ) -> pb.JobChoice:
        if job and everywhere:
            raise errors.InvalidError("choose one job or all namespaces, not both")
        if job:
            return pb.JobChoice(**self._target(job, "", namespace), label_selector=selector)
        where = "" if everywhere else namespace or self.namespace
        return pb.JobChoice(namespace=where, label_selector=selector)


def _pod(listed: pb.ListedPod, cluster: str) -> Pod:
    obj = {"apiVersion": "v1", "kind": "Pod"} | orjson.loads(listed.object)
    obj["metadata"]["namespace"] = listed.namespace
    return Pod.of(obj | {"job": listed.job, "cluster": cluster})
