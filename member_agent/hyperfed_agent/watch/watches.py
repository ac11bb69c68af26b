"""Passes the member's nodes, pods, jobs and dependencies to the core, and checks its API server."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from hyperfed import features, marks
from hyperfed.allowance import Allowance
from hyperfed.errors import ConfigError
from hyperfed.jitter import jittered
from hyperfed.jsontypes import Json
from hyperfed.kube import Informer, KubeClient, KubeError
from hyperfed.shortening import shortened
from hyperfed.v1.member_pb2 import MemberInfo
from hyperfed_agent.core.cluster import readers
from hyperfed_agent.core.cluster.topology import ClusterTopology
from hyperfed_agent.core.kinds import vcjob
from hyperfed_agent.core.kinds.kinds import runnable
from hyperfed_agent.core.model import Pod, Ref
from hyperfed_agent.core.resources import (
    FIXTURES,
    NAMESPACE,
    NODE,
    OPTIONAL,
    POD,
    PRIVATE,
    SECRET,
    is_namespaced,
)
from hyperfed_agent.driver import Driver
from hyperfed_agent.paths import path_of
from hyperfed_agent.watch.dependency_watches import DependencyWatches
from hyperfed_agent.watch.device_watches import DeviceWatches
from hyperfed_agent.watch.exec_right import ExecRight
from hyperfed_agent.watch.gangs import GangChoice
from hyperfed_agent.watch.kind_watches import KindWatches
from hyperfed_agent.watch.kueue_watches import KueueWatches
from hyperfed_agent.watch.operator_watches import OperatorWatches
from hyperfed_agent.watch.topology_watches import TopologyWatches

log = logging.getLogger(__name__)

T = TypeVar("T")

PROBE_SECONDS = 10


async def read_member_id(client: KubeClient) -> str:
    namespace = await client.get(path_of(NAMESPACE.at("", "kube-system")))
    return str(namespace["metadata"]["uid"])


async def await_member_id(client: KubeClient) -> str:
    failures = 0
    while True:
        try:
            return await read_member_id(client)
        except KubeError as error:
            log.warning("waiting for the API server: %s", error.message)
        failures += 1
        await asyncio.sleep(jittered(failures, 0.1, 5))


def require_same_member(saved: str, found: str) -> None:
    if saved != found:
        raise ConfigError(
            f"the state folder belongs to another cluster (its kube-system has the UID {saved}, "
            f"and this one's is {found}); check the kubeconfig, or join with a new state folder"
        )


def _watched_in(kind: Ref, allowance: Allowance) -> tuple[str, ...]:
    """The namespaces to watch, limited to those that the agent has rights in. "" means all."""
    if kind == SECRET and allowance.secret_namespaces is not None:
        return allowance.secret_namespaces
    return (is_namespaced(kind) and allowance.named_namespaces) or ("",)


class Watches:
    def __init__(
        self,
        client: KubeClient,
        driver: Driver,
        member_id: str,
        gangs: GangChoice | None = None,
        topology_labels: tuple[str, ...] = (),
        ignore_kueue: bool = False,
    ) -> None:
        self._gangs = gangs or GangChoice()
        self._kinds = KindWatches(client, driver, self._publish)
        self._kueue = None if ignore_kueue else KueueWatches(client, driver, self._publish)
        self._devices = DeviceWatches(client, driver, self._publish)
        self._client = client
        self._driver = driver
        self._member_id = member_id
        self._version = ""
        self._trouble = self._lease_trouble = self._journal_trouble = ""
        self._informers: dict[Ref, Informer[Any]] = {}
        core = driver.core
        self._topology = ClusterTopology(topology_labels, core.node_changed)
        self._topology_watches = TopologyWatches(client, self._topology, self._publish)
        self._add(NODE, readers.read_node, self._topology.node_changed)
        self.on_pod: Callable[[Pod | None, Pod | None], None] = lambda old, new: None
        self._add(POD, readers.read_pod, self._pod_changed)
        self._add(vcjob.TYPE, partial(vcjob.read, core.cluster), core.job_changed, core.job_deleted)
        private = [ref.at(name) for ref in PRIVATE for name in _watched_in(ref, core.allowance)]
        for ref in (*FIXTURES, *private):
            read = partial(readers.read_object_info, core.cluster, ref.type)
            self._add(ref, read, core.object_changed)
        allowed = (k for k in OPTIONAL if not core.allowance.kind_refusal(k.api_version, k.kind))
        unwatched = (kind for kind in allowed if kind not in FIXTURES)
        self._optional = DependencyWatches(unwatched, self._watch_copies)
        self._exec = ExecRight(client, core.allowance.named_namespaces, self._publish)
        self._operators = OperatorWatches(client, driver, self._publish)

    def _watch_copies(self, kind: Ref) -> list[Informer[Any]]:
        core = self._driver.core
        read = partial(readers.read_object_info, core.cluster, kind)
        refs = map(kind.at, _watched_in(kind, core.allowance))
        return [self._informer(ref, read, core.object_changed) for ref in refs]

    def _add(
        self,
        ref: Ref,
        read: Callable[[Json], T],
        on_change: Callable[[T | None, T | None], None],
        on_deleted: Callable[[T], None] | None = None,
    ) -> None:
        self._informers[ref] = self._informer(ref, read, on_change, on_deleted)

    def _informer(
        self,
        ref: Ref,
        read: Callable[[Json], T],
        on_change: Callable[[T | None, T | None], None],
        on_deleted: Callable[[T], None] | None = None,
    ) -> Informer[T]:
        def changed(old: T | None, new: T | None) -> None:
            on_change(old, new)
            self._driver.wake()

        only_ours = ref.type in (*PRIVATE, *OPTIONAL) and ref.type not in FIXTURES
        return Informer(
            self._client,
            path_of(ref),
            changed,
            slim=read,
            params={"labelSelector": f"{marks.MANAGED}=true"} if only_ours else None,
            on_deleted=on_deleted,
            on_status=self._publish,
        )

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        self._driver.core.pod_changed(old, new)
        self.on_pod(old, new)

    def lease_changed(self, trouble: str) -> None:
        self._lease_trouble = trouble
        self._publish()

    def journal_changed(self, trouble: str) -> None:
        self._journal_trouble = trouble
        self._publish()

    async def run(self) -> None:
        # In the wrong cluster every job would look vanished, so nothing is read before this.
        await self._probe_until_answered()
        async with asyncio.TaskGroup() as tasks:
            for informer in self._informers.values():
                tasks.create_task(informer.run(), name=f"watch {informer.path}")
            tasks.create_task(self._kinds.run(), name="further kinds")
            if self._kueue:
                tasks.create_task(self._kueue.run(), name="kueue")
            tasks.create_task(self._topology_watches.run(), name="topology")
            tasks.create_task(self._optional.run(), name="optional dependencies")
            tasks.create_task(self._operators.run(), name="operators' objects")
            tasks.create_task(self._devices.run(), name="devices")
            tasks.create_task(self._exec.run(), name="right to exec")
            while True:
                await asyncio.sleep(PROBE_SECONDS)
                await self._probe_until_answered()

    async def _probe_until_answered(self) -> None:
        """Retry until the server answers. A watch can't tell a frozen server from a quiet one."""
        failures = 0
        while True:
            try:
                async with asyncio.timeout(PROBE_SECONDS):
                    require_same_member(self._member_id, await read_member_id(self._client))
                    self._version = (await self._client.get("/version")).get("gitVersion", "")
                trouble = ""
            except (KubeError, TimeoutError) as error:
                trouble = str(error) or f"the API server gave no answer in {PROBE_SECONDS} s"
            if trouble and not self._trouble:
                log.warning("%s", trouble)
            self._trouble = trouble
            self._publish()
            if not trouble:
                return
            failures += 1
            await asyncio.sleep(jittered(failures, 0.1, 3))

    def _publish(self) -> None:
        # Deleting a namespace deletes the agent's rights in it. That must stop only its own jobs.
        informers = {
            ref: each
            for ref, each in self._informers.items()
            if not (ref.namespace and each.trouble and each.forbidden)
        }
        unread = (informer.trouble for informer in informers.values())
        troubles = (self._trouble, *unread, self._kinds.trouble, self._lease_trouble)
        volcano, served = informers[vcjob.TYPE], self._kinds.served
        # A watch learns of its kind sooner than discovery does.
        kinds = [vcjob.TYPE] if volcano.synced.is_set() and volcano.served else []
        kinds += [ref for ref in served if ref != vcjob.TYPE and runnable(ref)]
        allowance = self._driver.core.allowance
        self._optional.follow(served)
        usable = [*(kind for kind in OPTIONAL if kind in FIXTURES), *self._optional.usable]
        self._operators.follow(served)
        member = MemberInfo(
            trouble=shortened(next(filter(None, troubles), "")),
            kubernetes_version=self._version,
            kinds=[f"{ref.api_version}/{ref.kind}" for ref in kinds],
            gang_schedulers=self._gangs.among(served),
            allowed_namespaces=allowance.namespaces,
            allowed_kinds=allowance.kinds,
            allowed_privileges=allowance.privileges,
            allows_exec=allowance.exec,
            dependency_kinds=[f"{ref.api_version}/{ref.kind}" for ref in usable],
            features=sorted(features.ALL - (set() if self._exec.granted else {features.POD_EXEC})),
            journal_trouble=shortened(self._journal_trouble),
            topology=self._topology.message,
        )
        synced = self._kinds.synced and all(each.synced.is_set() for each in informers.values())
        synced &= self._topology_watches.synced
        synced &= not self._kueue or self._kueue.synced
        synced &= self._devices.synced and self._exec.asked
        self._driver.core.member_changed(member, synced and self._operators.listed())
        self._driver.wake()
