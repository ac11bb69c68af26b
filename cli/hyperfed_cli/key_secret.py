"""Lets the `keys` commands edit a Kubernetes Secret as if it were a folder."""

import base64
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from hyperfed.errors import ConfigError
from hyperfed.jsontypes import Json
from hyperfed.kube import KubeClient, KubeError


async def edit_secret(place: str, kubeconfig: Path | None, change: Callable[[Path], None]) -> None:
    """Apply `change`. The write is conditional, so that two runs can't lose each other's keys."""
    if not (match := re.fullmatch(r"([a-z0-9-]+)/([a-z0-9][a-z0-9.-]*)", place)):
        raise ConfigError(f"--secret {place!r} is not NAMESPACE/NAME")
    secrets, name = f"/api/v1/namespaces/{match[1]}/secrets", match[2]
    async with await KubeClient.open(kubeconfig) as client:
        while True:
            try:
                return await _try(client, secrets, name, change)
            except KubeError as error:
                if error.status != 409:
                    raise ConfigError(f"can't use the Secret {place}: {error}") from None


async def _try(client: KubeClient, secrets: str, name: str, change: Callable[[Path], None]) -> None:
    live: Json = {}
    try:
        live = await client.get(f"{secrets}/{name}")
    except KubeError as error:
        if error.status != 404:
            raise
    data = _changed(live.get("data") or {}, change)
    if not live:
        await client.create(secrets, {"metadata": {"name": name}, "data": data})
    elif data != live.get("data"):
        await client.replace(f"{secrets}/{name}", live | {"data": data})


def _changed(data: dict[str, str], change: Callable[[Path], None]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name, value in data.items():
            (folder / name).write_bytes(base64.b64decode(value))
        change(folder)
        files = (path for path in folder.iterdir() if path.name != "lock")
        return {path.name: base64.b64encode(path.read_bytes()).decode() for path in files}
