"""Checks the admin token, and picks up a new one from the key folder while the hub runs.

The store keeps the digests of replaced tokens, so an old copy of the keys brings none back.
"""

import logging
from collections.abc import Callable
from contextlib import suppress

from hyperfed.errors import AuthError, ConfigError, UnavailableError
from hyperfed_services.access.credentials import Keys, retired_key
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import StoreFullError, Txn
from hyperfed_services.store.listers import Listers
from hyperfed_services.store.writer import StoreWriter

log = logging.getLogger(__name__)
_LOOK_SECONDS = 1
_RETIRED_AT_ONCE = 100
_REPLACED = (
    "this admin token was replaced; take the new one from the hub's config.yaml. "
    "If that has this one too, run `hyperfed pki rotate-admin-token`"
)


def check_admin(keys: Keys, listers: Listers, token: str) -> None:
    if listers.retired and listers.revision_of(retired_key(token)):
        raise AuthError(_REPLACED)
    keys.check_client(token)


async def follow_admin_token(
    keys: Keys, store: StoreWriter, on_change: Callable[[], None], clock: Clock
) -> None:
    announced, logged = keys.admin_token, ""
    while True:
        try:
            keys.reload_admin_token()
            await _retire(keys.retired_digests(), store)
            if announced != keys.admin_token:
                on_change()
                announced = keys.admin_token
                log.info("the admin token was replaced")
            check_admin(keys, store.listers, keys.admin_token)
            logged = ""
        except (AuthError, ConfigError, OSError) as error:
            if str(error) != logged:
                log.error("trouble with admin.token: %s", error)
            logged = str(error)
        await clock.sleep(_LOOK_SECONDS)


async def _retire(digests: list[str], store: StoreWriter) -> None:
    unrecorded = [fmt.key(fmt.RETIRED, d) for d in digests if d not in store.listers.retired]
    if unrecorded:
        with suppress(UnavailableError, StoreFullError):
            await store.commit(Txn(dict.fromkeys(unrecorded[:_RETIRED_AT_ONCE], fmt.encode({}))))
