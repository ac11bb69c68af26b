"""Binds the store to one set of hub keys, and detects an unfinished restore."""

from hyperfed.errors import ConfigError
from hyperfed.jsontypes import Json
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import Etcd, Txn

SEAL = fmt.key(fmt.GUARDS, fmt.SEAL)
RESTORED = fmt.key(fmt.GUARDS, fmt.RESTORED)
RESTORING = fmt.encode({"restoring": True})


def refuse_unfinished(seal: Json | None) -> None:
    if seal and seal.get("restoring"):
        raise ConfigError(
            "a restore of this store has not finished; if it was interrupted, "
            "run `hyperfed restore` again"
        )


async def bind_keys(etcd: Etcd, fingerprint: str, *, replace: bool = False) -> None:
    """The first hub on a store decides its keys. Raises ConfigError in a hub with others."""
    while True:
        entry = await etcd.get(SEAL)
        seal = fmt.decode(entry.value) if entry.value else {}
        refuse_unfinished(seal)
        if seal.get("keys") == fingerprint:
            return
        if seal and not replace:
            raise ConfigError(
                "this etcd belongs to hubs with other keys; give every replica the same "
                "--pki-dir. If those keys are lost, start one hub with --replace-keys"
            )
        await etcd.commit(Txn({SEAL: fmt.encode({"keys": fingerprint})}, {SEAL: entry.revision}))
