"""Uses API discovery to find which kinds a member serves, and their plural names."""

import asyncio
import logging
from collections.abc import Iterable

from hyperfed.kube import KubeClient, KubeError
from hyperfed.registry import KINDS
from hyperfed_agent.core.kinds.kinds import runnable
from hyperfed_agent.core.model import Ref
from hyperfed_agent.core.resources import OPTIONAL, POD_GROUPS

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 5
_ROUNDS = 6
_VERBS = {"get", "list", "watch", "create", "delete"}
_WORKLOAD_GROUPS = frozenset(
    [kind.group for kind in KINDS if kind.runs_on_members and "." in kind.group]
    + [kind.api_version.partition("/")[0] for kind in POD_GROUPS]
    + [kind.group for kind in OPTIONAL.values() if not kind.group.endswith("k8s.io")]
)
"""The API groups that an operator may bring at any time. They are read in every round."""


class Discovery:
    def __init__(self, client: KubeClient) -> None:
        self._client = client
        self._versions: dict[str, dict[Ref, str]] = {}
        self._unread: set[str] = set()
        self._round = 0
        self._slots = asyncio.Semaphore(8)
        self.plurals: dict[Ref, str] = {}
        """The plural of each namespaced kind, or dependency, that can be created and watched."""

    async def refresh(self, wanted: Iterable[Ref]) -> None:
        """Read the groups that are new, `wanted` or those of built-in kinds, and a share of the
        others. A group that doesn't answer stays as it was."""
        listed = [
            version["groupVersion"]
            for group in (await self._client.get("/apis")).get("groups") or ()
            for version in group.get("versions") or ()
        ]
        pressing = {kind.api_version for kind in wanted}
        self._round += 1
        due = [
            version
            for index, version in enumerate(filter(_may_hold_work, listed))
            if version not in self._versions
            or version in pressing
            or version.partition("/")[0] in _WORKLOAD_GROUPS
            or (index + self._round) % _ROUNDS == 0
        ]
        await asyncio.gather(*map(self._read, due))
        self._versions = {v: self._versions[v] for v in listed if v in self._versions}
        self.plurals = {k: p for kinds in self._versions.values() for k, p in kinds.items()}

    def knows(self, kind: Ref) -> bool:
        """Whether discovery worked for this kind's group, so a missing kind is really absent."""
        return kind.api_version not in self._unread

    async def _read(self, version: str) -> None:
        try:
            async with self._slots, asyncio.timeout(_ANSWER_SECONDS):
                resources = (await self._client.get(f"/apis/{version}")).get("resources") or ()
        except (KubeError, TimeoutError) as error:
            if version not in self._unread:
                log.warning("can't discover the kinds of %s: %s", version, str(error) or "timeout")
            self._unread.add(version)
            self._versions.setdefault(version, {})
            return
        self._unread.discard(version)
        self._versions[version] = {
            Ref(version, found["kind"]): found["name"]
            for found in resources
            if found.get("namespaced") or Ref(version, found["kind"]) in OPTIONAL
            if _VERBS.issubset(found.get("verbs") or ())
        }


def _may_hold_work(version: str) -> bool:
    return any(kind.api_version == version for kind in (*POD_GROUPS, *OPTIONAL)) or runnable(
        Ref(version, "Any")
    )
