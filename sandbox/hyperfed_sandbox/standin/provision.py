"""Sets up a new member: CRDs, nodes, other tenants' pods, the default queue and admission."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from hyperfed.errors import HyperfedError
from hyperfed.jsontypes import Json
from hyperfed.kube import KubeClient, KubeError
from hyperfed_sandbox.standin.kueue import jobs
from hyperfed_sandbox.standin.objects import KINDS, condition, header_of, key_of, path_of
from hyperfed_sandbox.standin.volcano.queues import ROOT

log = logging.getLogger(__name__)

_CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_VOLCANO = ("Job", "PodGroup", "Queue", "Command")
_AT_ONCE = 16


async def provision(
    client: KubeClient,
    crds: list[Json],
    objects: list[Json],
    webhooks: dict[str, Json],
    *,
    has_volcano: bool,
) -> None:
    """`webhooks` is empty if there is to be no stand-in for Volcano."""
    names = {crd["metadata"]["name"] for crd in crds}
    missing = [name for name in map(_crd_name, _VOLCANO) if name not in names]
    if webhooks and has_volcano and missing:
        raise HyperfedError(f"the stand-in for Volcano needs the CRDs {', '.join(missing)}")
    await install(client, crds, objects)
    if _crd_name("Queue") in names:
        for name in (ROOT, "default") if webhooks else ("default",):
            await _add_queue(client, name, ROOT if webhooks and name != ROOT else "")
    await asyncio.gather(*(_create(client, path, obj) for path, obj in webhooks.items()))
    if webhooks and has_volcano:
        await _until(lambda: _admission_works(client))


async def provision_kueue(
    client: KubeClient, objects: list[Json], webhooks: dict[str, Json], kinds: list[str]
) -> None:
    """Its CRDs must be there. `kinds` are those that it manages."""
    namespaces = dict.fromkeys(filter(None, (key_of(obj)[0] for obj in objects)))
    await populate(client, [{"kind": "Namespace", "metadata": {"name": n}} for n in namespaces])
    await populate(client, objects)
    await asyncio.gather(*(_create(client, path, obj) for path, obj in webhooks.items()))
    for kind in kinds[:1]:
        await _until(partial(_suspends, client, kind))


async def _suspends(client: KubeClient, kind: str) -> bool:
    try:
        job = await client.create(path_of(kind, "default"), jobs.sample(kind), dry_run=True)
    except KubeError as error:
        return error.status == 404  # Without its CRD there is nothing to wait for.
    return jobs.Job(kind, job).suspended


async def install(client: KubeClient, crds: list[Json], objects: list[Json]) -> None:
    await _until(lambda: _answers(client, "/api/v1/namespaces/default"))
    await asyncio.gather(*(_install(client, crd) for crd in crds), populate(client, objects))


async def _add_queue(client: KubeClient, name: str, parent: str) -> None:
    """It is open from the start, as in a cluster whose Volcano has been running."""
    spec = {"weight": 1} | ({"parent": parent} if parent else {})
    queue = header_of("Queue") | {"metadata": {"name": name}, "spec": spec}
    await _create(client, path_of("Queue"), queue)
    await client.patch(f"{path_of('Queue', name=name)}/status", {"status": {"state": "Open"}})


def _crd_name(kind: str) -> str:
    version, plural = KINDS[kind]
    return f"{plural}.{version.partition('/')[0]}"


async def _install(client: KubeClient, crd: Json) -> None:
    await _create(client, _CRDS, crd)
    path = f"{_CRDS}/{crd['metadata']['name']}/status"

    async def backdate() -> bool:
        # An API server delays every create by 2 s while its CRD is under 5 s old, for the sake of
        # peers that this one doesn't have.
        stored = await client.get(path)
        established = condition(stored, "Established")
        if established.get("status") != "True":
            return False
        index = stored["status"]["conditions"].index(established)
        field = f"/status/conditions/{index}/lastTransitionTime"
        patch = [{"op": "replace", "path": field, "value": "2000-01-01T00:00:00Z"}]
        await client.patch(path, patch, kind="json")
        return True

    await _until(backdate)


async def populate(client: KubeClient, objects: list[Json]) -> None:
    """Create the objects, one kind after another."""
    slots = asyncio.Semaphore(_AT_ONCE)

    async def create(obj: Json) -> None:
        kind = obj["kind"]
        async with slots:
            await _create(client, path_of(kind, key_of(obj)[0]), obj | header_of(kind))
            # Unlike a node's, a claim's status is dropped when it is created.
            if kind == "ResourceClaim" and "status" in obj:
                path = f"{path_of(kind, *key_of(obj))}/status"
                await client.patch(path, {"status": obj["status"]})

    for kind in dict.fromkeys(obj["kind"] for obj in objects):
        await asyncio.gather(*(create(obj) for obj in objects if obj["kind"] == kind))


async def _admission_works(client: KubeClient) -> bool:
    """An API server takes up webhooks a moment after storing them."""
    job = {"apiVersion": KINDS["Job"][0], "kind": "Job", "metadata": {"name": "probe"}}
    spec = {"queue": "no-such-queue", "tasks": [{"replicas": 1}]}
    try:
        await client.create(path_of("Job", "default"), job | {"spec": spec}, dry_run=True)
    except KubeError as error:
        # Without the defaults of the first webhook, the second would refuse it for other reasons.
        return "unable to find job queue" in error.message
    return False


async def _answers(client: KubeClient, path: str) -> bool:
    try:
        return bool(await client.get(path))
    except KubeError:
        return False


async def _create(client: KubeClient, path: str, obj: Json) -> None:
    async def created() -> bool:
        try:
            await client.create(path, obj)
        except KubeError as error:
            if error.status in (400, 422):
                raise
            if error.status == 409:
                return True
            # Anything else is a server, or a new kind, that is still starting.
            log.warning("can't create in %s yet: %s", path, error)
            return False
        return True

    await _until(created)


async def _until(done: Callable[[], Awaitable[bool]]) -> None:
    """There is no deadline, since whoever started the sandbox has one."""
    while not await done():
        await asyncio.sleep(0.05)
