"""Gives the client its methods that watch objects, and wait for one to meet a condition."""

import math
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing

from hyperfed import errors
from hyperfed.client import messages
from hyperfed.client.objects import ObjectCalls
from hyperfed.client.retries import RECONNECT_SECONDS
from hyperfed.client.wait_conditions import WaitCondition
from hyperfed.client.watch_resume import OpenBatch
from hyperfed.resources import (
    Resource,
    WatchEvent,
)
from hyperfed.v1 import (
    api_pb2,
)


def _events(response: api_pb2.WatchResponse, batch: OpenBatch) -> Iterable[WatchEvent]:
    if response.change == api_pb2.CHANGE_BOOKMARK:
        return batch.close(response.resource_version)
    return batch.take(messages.watch_event(response))


class WatchCalls(ObjectCalls):
    async def watch(
        self,
        kind: str,
        name: str = "",
        *,
        namespace: str | None = None,
        all_namespaces: bool = False,
        selector: str = "",
        resource_version: str = "",
    ) -> AsyncGenerator[WatchEvent]:
        """Yield every object as ADDED and then changes, or only those after `resource_version`.

        It resumes by itself when the hub has been away. It raises ExpiredError if that was for
        longer than etcd keeps its history.
        """
        request = api_pb2.WatchRequest(
            kind=kind,
            name=name,
            namespace="" if all_namespaces else namespace or self.namespace,
            label_selector=selector,
            resource_version=resource_version,
            bundled=True,
        )
        await self._call("List", api_pb2.ListRequest(kind="namespace", page_size=1))
        batch = OpenBatch(resource_version)
        while True:
            try:
                async with aclosing(self._connection.stream("Watch", request, None)) as bundles:
                    async for bundle in bundles:
                        request.resource_version = bundle.resource_version
                        for response in (*bundle.earlier, bundle):
                            for event in _events(response, batch):
                                yield event
            except errors.UnavailableError:
                batch.interrupt()
                await self._connection.pause()

    async def wait(
        self,
        target: Resource | str,
        name: str = "",
        *,
        condition: str | Callable[[Resource], bool] = "Completed",
        timeout: float | None = None,
        namespace: str | None = None,
        progress: Callable[[Resource], object] | None = None,
    ) -> Resource:
        """Wait for a phase, or for "Finished", which is either end. It outlasts hub restarts.

        `condition` may also be a function that tests the object.
        Raises WaitFailedError as soon as the condition can't come, and WaitTimeoutError.
        """
        where = self._target(target, name, namespace)
        goal = WaitCondition.of(await self._kind(target), where["name"], condition)
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        # A Resource has its UID, so the hub needn't be reachable when the wait begins.
        last = await self._latest(target) if isinstance(target, Resource) else None
        if not isinstance(target, Resource):
            target = last = await self.get(target, name, namespace=namespace)
        # The given name may be the short one of an array's task.
        uid, where["name"] = target.metadata.uid, target.name

        def see(resource: Resource | None) -> bool:
            if resource is None or resource.metadata.uid != uid:
                raise errors.WaitFailedError(f"{goal} was deleted")
            if progress:
                progress(resource)
            return goal.reached(resource)

        if last and see(last):
            return last
        while (left := deadline - time.monotonic()) > 0:
            # The reason why a job waits changes without any event, so the watch is restarted now
            # and then.
            request = api_pb2.WatchRequest(bundled=False, **where)
            stream = self._connection.stream("Watch", request, min(left, 5))
            current = None
            try:
                async with aclosing(stream) as responses:
                    async for response in responses:
                        if response.object:
                            gone = response.change == api_pb2.CHANGE_DELETED
                            current = None if gone else Resource.from_json(response.object)
                        elif see(current) and current:
                            return current
                        last = current or last
            except errors.UnavailableError:
                await self._connection.pause()
        raise errors.WaitTimeoutError(goal.missed(last))

    async def _latest(self, target: Resource) -> Resource | None:
        """Read the object again. Return None if the hub can't be reached."""
        request = api_pb2.GetRequest(**self._target(target, "", None))
        try:
            response = await self._connection.call("Get", request, RECONNECT_SECONDS)
        except errors.UnavailableError:
            return None
        except errors.NotFoundError:
            raise errors.WaitFailedError(f"{target.type.key}/{target.name} was deleted") from None
        return Resource.from_json(response.object)
