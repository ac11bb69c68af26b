"""Asks the API server whether the agent may use `exec`, without which it delivers no workdir."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from hyperfed.kube import KubeClient, KubeError

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_LACKING_SECONDS, _GRANTED_SECONDS = 30, 300


class ExecRight:
    def __init__(
        self, client: KubeClient, namespaces: Sequence[str], on_change: Callable[[], None]
    ) -> None:
        """Without `namespaces`, the right must hold throughout the cluster."""
        self._client, self._namespaces, self._on_change = client, namespaces or ("",), on_change
        self.granted = False
        self.asked = False

    async def run(self) -> None:
        while True:
            with suppress(KubeError):
                self.granted = await self._ask()
            self.asked = True
            self._on_change()
            await asyncio.sleep(_GRANTED_SECONDS if self.granted else _LACKING_SECONDS)

    async def _ask(self) -> bool:
        # One namespace is enough, since deleting another takes the agent's rights there with it.
        for namespace in self._namespaces:
            # A WebSocket counts as `get`.
            deed = {"namespace": namespace, "verb": "get", "resource": "pods"}
            spec = {"resourceAttributes": deed | {"subresource": "exec"}}
            if (await self._client.create(_REVIEWS, {"spec": spec}))["status"]["allowed"]:
                return True
        return False
