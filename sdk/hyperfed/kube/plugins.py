"""Runs a kubeconfig's exec plugin, and caches its answer until that expires."""

import base64
import math
import time
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from hyperfed.jsontypes import Json

_LEAD_SECONDS = 5
_LEAST_SECONDS = 10
"""A plugin with a cache of its own may repeat an answer that is about to expire."""
_PEM_FIELDS = {
    "clientCertificateData": "client-certificate-data",
    "clientKeyData": "client-key-data",
}


@dataclass(frozen=True, slots=True)
class Answer:
    plugin: Json = field(repr=False)
    user: Json = field(repr=False)
    """The credential, as the fields of a user in a kubeconfig."""
    due: float
    """When to run the plugin again, by `time.time()`: just before this answer expires."""


async def ask(plugin: Any, folder: Path) -> Answer:
    """Run a plugin, given the loader's node for `exec` and the kubeconfig's folder."""
    from kubernetes.aio.config.exec_provider import ExecProvider

    provider, began = ExecProvider(plugin), time.monotonic()
    if "/" in provider.args[0]:
        provider.args[0] = str(folder.absolute() / provider.args[0])
    status = await provider.run()
    user = {"token": status["token"]} if status.get("token") else {}
    for name, field_name in _PEM_FIELDS.items():
        if status.get(name):
            user[field_name] = base64.b64encode(status[name].encode()).decode()
    due = math.inf
    if expiry := status.get("expirationTimestamp"):
        lead = time.monotonic() - began + _LEAD_SECONDS
        due = max(datetime.fromisoformat(expiry).timestamp() - lead, time.time() + _LEAST_SECONDS)
    return Answer(plugin.value, user, due)
