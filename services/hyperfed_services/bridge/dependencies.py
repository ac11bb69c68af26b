"""Copies the ConfigMaps, Secrets and other objects that bridged workloads need, and no others."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from hyperfed import manifests
from hyperfed.errors import HyperfedError, InvalidError, UnavailableError
from hyperfed.jsontypes import Json
from hyperfed.kinds import podsets
from hyperfed.kinds.vcjob import child
from hyperfed.kube import Informer, KubeError
from hyperfed.registry import (
    JOB_TEMPLATE,
    OPTIONAL_DEPENDENCIES,
    SECRET,
    SERVICE_ACCOUNT,
    VOLUME_CLAIM,
)
from hyperfed_hub.model.records import Placement
from hyperfed_services.api.ownership import bridged, is_from, origin_of
from hyperfed_services.api.writer import ObjectWriter
from hyperfed_services.bridge.attached import ATTACHED, Attached
from hyperfed_services.bridge.control import Control, Key, fetch, path_to
from hyperfed_services.bridge.objects import is_for_hub, manifest_of, slim
from hyperfed_services.bridge.refusals import RefusalRecords, unaccepted
from hyperfed_services.bridge.scope import FOLLOWING
from hyperfed_services.controllers.flows.cache import FlowCache
from hyperfed_services.store.format import Stored
from hyperfed_services.store.listers import Listers

_KINDS = {kind.name: kind for kind in FOLLOWING}
_IN_EVERY_CLUSTER = {
    ("ConfigMap", "kube-root-ca.crt"),
    ("ServiceAccount", "default"),
    ("PriorityClass", "system-cluster-critical"),
    ("PriorityClass", "system-node-critical"),
}
# An account's `secrets` are its tokens. A default class would be the hub's only while it is named.
_LOCAL_FIELDS = ("secrets", "globalDefault")
_CONTENT = ("data", "binaryData", "imagePullSecrets")
_ACCOUNT_TOKEN = "kubernetes.io/service-account-token"


class NamesakeError(HyperfedError):
    """The hub has an object of the same name with other content."""


def needs_of(stored: Stored, placement: Placement | None = None) -> set[Key]:
    """Returns the objects that `stored` names.

    Its placement adds those from overrides and patches.
    """
    refs: list[podsets.Ref] = []
    if stored.workload:
        templates = [group.template for group in stored.workload.groups.values()]
        templates += placement.templates() if placement else ()
        refs = [ref for template in set(templates) for ref in template.references]
    elif stored.kind is JOB_TEMPLATE:
        refs = list(child.references(stored.name[0], {"queue": ""} | stored.object["spec"]))
    elif stored.kind is SERVICE_ACCOUNT:
        # It names its pull secrets as a pod does.
        refs = list(podsets.references(stored.name[0], stored.object))
    return {
        (_KINDS[ref.kind], (ref.namespace, ref.name))
        for ref in refs
        if ref.kind in _KINDS and (ref.kind, ref.name) not in _IN_EVERY_CLUSTER
    }


def _version(obj: Json) -> tuple[str, str]:
    """Keeps only the name and version, so that unrelated Secrets aren't held in memory."""
    return obj["metadata"]["name"], obj["metadata"]["resourceVersion"]


class Dependencies:
    def __init__(
        self,
        listers: Listers,
        refusals: RefusalRecords,
        writer: ObjectWriter,
        control: Control,
        flows: FlowCache,
        touch: Callable[[Key], None],
    ) -> None:
        self._listers, self._writer, self._control, self._touch = listers, writer, control, touch
        self._flows, self._refusals = flows, refusals
        self._needs: dict[Key, set[Key]] = {}
        self._users = Counter[Key]()
        self._watched = Counter[Key]()
        """How many needs each collection has. Its key has an empty name."""
        self._changed = asyncio.Event()
        self._attached = Attached(control, self._note_namespaces)

    def _note_namespaces(self, namespaces: set[str]) -> None:
        for stored in self._listers.workloads.values() if namespaces else ():
            if stored.name[0] in namespaces:
                self.note((stored.kind, stored.name))

    def attached_to(self, stored: Stored) -> set[Key]:
        """Returns the objects that belong to a workload, though it doesn't name them."""
        groups = stored.workload.groups.values() if stored.workload else ()
        children = {(group.template, group.object_name(0)) for group in groups}
        if placement := self._listers.placements.get(stored.uid):
            children |= {(child.template, child.name) for child in placement.children.values()}
        return self._attached.of(children)

    def note(self, key: Key) -> None:
        """Call it when an object on the hub, or its placement, has changed."""
        listers, needs = self._listers, set[Key]()
        if (stored := listers.objects[key[0]].get(key[1])) and self._control.scope.covers(
            key[1][0]
        ):
            array = stored.array_task and listers.arrays.get(stored.array_task.array_uid)
            owner = array or self._flows.flow_of(stored.uid) or stored
            if origin_of(owner.object) is not None:
                needs = needs_of(stored, listers.placements.get(stored.uid))
                needs |= self.attached_to(stored)
                # A claim holds data, so it stays until it is deleted in the control cluster.
                needs |= {key} if key[0] is VOLUME_CLAIM else set()
        self._set_needs(key, needs)

    def _set_needs(self, user: Key, needs: set[Key]) -> None:
        before = self._needs.pop(user, set())
        self._needs.update({user: needs} if needs else {})
        for keys, step in ((needs - before, 1), (before - needs, -1)):
            for key in keys:
                if _count(self._users, key, step):
                    self._touch(key)
                if _count(self._watched, (key[0], (key[1][0], "")), step):
                    self._changed.set()

    async def run(self) -> None:
        """Watches a namespace only while something in it is needed."""
        running: dict[Key, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._attached.run(), name="bridge dependencies")
            while True:
                self._changed.clear()
                for key in running.keys() - self._watched.keys():
                    running.pop(key).cancel()
                for key in self._watched.keys() - running.keys():
                    changed = partial(self._on_change, key)
                    informer = Informer(self._control.client, _path(key), changed, slim=_version)
                    running[key] = tasks.create_task(informer.run(), name="bridge dependencies")
                await self._changed.wait()

    def _on_change(
        self, collection: Key, old: tuple[str, str] | None, new: tuple[str, str] | None
    ) -> None:
        kind, (namespace, _) = collection
        if (entry := new or old) and (key := (kind, (namespace, entry[0]))) in self._users:
            self._touch(key)

    async def bring(self, user: Key, keys: set[Key]) -> list[str]:
        """Copies dependencies before their workload is stored, and returns warnings."""
        self._set_needs(user, keys)
        notes = [await self._copy(key) for key in sorted(keys, key=_path)]
        return list(filter(None, notes))

    async def settle(self, key: Key) -> None:
        if key[0] in ATTACHED and key not in self._users:
            held = self._listers.objects[key[0]].get(key[1])
            if (
                held
                and origin_of(held.object) is not None
                and not self._attached.is_current(key[0])
            ):
                raise UnavailableError("a job may turn out to need it")
        with suppress(NamesakeError):  # It keeps new jobs out, and those that run go on.
            await (self._copy(key) if key in self._users else self._drop(key))

    async def _copy(self, key: Key) -> str:
        kind, name = key
        named = f"{kind.name} {name[1]}"
        try:
            obj = await fetch(self._control.client, _path(key))
        except KubeError as error:
            if error.status in (403, 404) and kind.name in OPTIONAL_DEPENDENCIES:
                # The job may well mean the members' own, so this doesn't hold it up.
                return f"the hub is forbidden to read the {named} here" * (error.status == 403)
            if error.status != 403 or kind is not SECRET:
                raise
            # Even if the hub has one of that name, since it may not be what the author means.
            raise KubeError(403, error.reason, _unreadable(key)) from None
        held = self._listers.objects[kind].get(name)
        if obj and kind is VOLUME_CLAIM and held:
            # This cluster's controllers may have filled in the rest since.
            obj["spec"] = held.object["spec"] | {"resources": obj["spec"]["resources"]}
        elif obj and kind is VOLUME_CLAIM and obj["spec"].get("volumeName"):
            return f"{named} is bound to a volume of this cluster, and stays here"
        if held and origin_of(held.object) is None:
            await self._refusals.set(kind.key, name, None)
            if obj and any((obj.get(f) or None) != (held.object.get(f) or None) for f in _CONTENT):
                raise NamesakeError(
                    f"the hub has a {named} with other content, which was applied with hyperfed; "
                    "delete one of the two"
                )
            return f"the hub's own {named} is used, and not this cluster's" if obj else ""
        if not (obj and is_for_hub(obj, kind)):
            await self._drop(key)
            return ""
        if kind is SECRET and obj.get("type") == _ACCOUNT_TOKEN:
            return f"{named} is a service account's token, and stays in this cluster"
        manifest = {k: v for k, v in manifest_of(slim(obj, kind)).items() if k not in _LOCAL_FIELDS}
        try:
            checked, _ = manifests.check(manifest)
            copy = bridged(checked, obj["metadata"]["uid"], self._control.origin)
            notes = [] if kind is VOLUME_CLAIM else await self.bring(key, needs_of(Stored(copy, 0)))
            await self._writer.take(copy)
        except InvalidError as error:
            # Otherwise its jobs would start with an old copy, or with a member's own object.
            await self._refusals.set(kind.key, name, unaccepted(kind, obj, str(error), held))
            return f"{named} can't follow: {error}"
        finally:
            self.note(key)
        await self._refusals.set(kind.key, name, None)
        return "; ".join(notes)

    async def _drop(self, key: Key) -> None:
        held = self._listers.objects[key[0]].get(key[1])
        if held and is_from(held, self._control.origin):
            await self._writer.delete(*key, held.uid, force=True)
        await self._refusals.set(key[0].key, key[1], None)


def _unreadable(key: Key) -> str:
    namespace, name = key[1]
    return (
        f"the hub is forbidden to read the Secret {name}; add {namespace} to its chart's "
        "bridge.secretNamespaces, or apply the job with hyperfed"
    )


def _path(key: Key) -> str:
    return path_to(key[0].api_version, key[0].plural, key[1])


def _count(counts: Counter[Key], key: Key, step: int) -> bool:
    """Adds `step` to a count. Returns whether the key was added or removed."""
    counts[key] += step
    if not counts[key]:
        del counts[key]
        return True
    return counts[key] == step
