"""Re-encrypts records after a key rotation, and clears a store whose keys are lost."""

import logging
from collections.abc import Iterable, Iterator

from hyperfed.errors import ConfigError, ExpiredError, UnavailableError
from hyperfed_services.maintenance.archive import section_of
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store import format as fmt
from hyperfed_services.store.cipher import (
    SECRETS,
    Cipher,
    UnreadableError,
    is_encrypted,
    is_private,
    name_of,
)
from hyperfed_services.store.etcd import Entry, Etcd, StoreFullError, Txn
from hyperfed_services.store.format import Stored
from hyperfed_services.store.writer import StoreWriter

log = logging.getLogger(__name__)
_LOOK_SECONDS = 1
_SWEEP_SECONDS = 60
"""The least time between two sweeps for one key. A replica that lags may write with another."""
_BYTES_PER_SECOND = 1 << 20
"""etcd keeps each old value until it is compacted, so a faster sweep could fill it."""
_EXPENDABLE = SECRETS, fmt.key(fmt.FAILURES, "")
"""The loss of these affects neither where nor how a job runs."""
_OF_WORK = (
    *(fmt.PLACEMENTS, fmt.TEMPLATES, fmt.STATUSES, fmt.FAILURES),
    *(fmt.FLOWS, fmt.STEPS, fmt.ARRAYS, fmt.STAGED),
)


async def follow_keys(cipher: Cipher, clock: Clock) -> None:
    """Reloads the keys file. After a faulty edit the hub goes on with the keys it has."""
    logged = ""
    while True:
        await clock.sleep(_LOOK_SECONDS)
        try:
            cipher.reload()
            logged = ""
        except ConfigError as error:
            if str(error) != logged:
                log.error("%s; going on with the keys from before", error)
            logged = str(error)


async def rewrite_records(etcd: Etcd, cipher: Cipher, clock: Clock) -> None:
    """Re-encrypts records that use an old key. The cipher has seen each, through the cache."""
    done_with, due = None, 0.0
    while True:
        id_, met = cipher.key_id, cipher.met
        if id_ != done_with or (met - {id_} and clock.monotonic() > due):
            cipher.met = {id_}
            try:
                count = await _sweep(etcd, cipher, clock) if met - {id_} else 0
            except (UnavailableError, ExpiredError, StoreFullError):
                cipher.met |= met
            else:
                if count or id_ != done_with:
                    how = f"encrypted with the key {id_.hex()}" if id_ else "stored unencrypted"
                    log.info("all Secrets are %s, like the other records; rewrote %d", how, count)
                done_with, due = id_, clock.monotonic() + _SWEEP_SECONDS
        await clock.sleep(_LOOK_SECONDS)


def _transactions(entries: Iterable[Entry]) -> Iterator[Txn]:
    """Each writes its keys only if they still have these revisions."""
    txn = Txn()
    for key, value, revision in entries:
        if not txn.has_room_for({key: value}):
            yield txn
            txn = Txn()
        txn.writes[key], txn.expect[key] = value, revision
    if txn.writes:
        yield txn


async def _sweep(etcd: Etcd, cipher: Cipher, clock: Clock) -> int:
    count = 0
    async for entries, _ in etcd.pages(fmt.PREFIX, raw=True):
        stale = (
            Entry(key, cipher.unseal(key, value) if is_encrypted(value) else value, revision)
            for key, value, revision in entries
            if value and is_private(key) and not cipher.is_current(value)
        )
        for txn in _transactions(stale):
            if (await etcd.commit(txn)).done:
                count += len(txn.writes)
            else:
                # An edit in between wins, and holds up no other key.
                for key, value in txn.writes.items():
                    count += (await etcd.commit(Txn({key: value}, {key: txn.expect[key]}))).done
            size = sum(len(value or b"") for value in txn.writes.values())
            await clock.sleep(size / _BYTES_PER_SECOND)
    return count


async def discard_unreadable(store: StoreWriter, cipher: Cipher) -> None:
    """Deletes the records that can't be decrypted because their keys are lost.

    A job whose records are only partly there would be stopped or run again. So if one that it may
    need is lost, all jobs are forgotten, and those in the members run on as strays.
    """
    lost, work = list[Entry](), list[Entry]()
    async for entries, _ in store.etcd.pages(fmt.PREFIX, raw=True):
        for key, value, revision in entries:
            try:
                # Refuses a newer format, before anything is deleted.
                data = fmt.decode(cipher.decrypt(key, value or b""))
            except UnreadableError:
                lost.append(Entry(key, None, revision))
                continue
            section = section_of(key)
            if section in _OF_WORK or (section == fmt.OBJECTS and Stored(**data).kind.runs):
                work.append(Entry(key, None, revision))
    if all(entry.key.startswith(_EXPENDABLE) for entry in lost):
        work = []
    # What is lost goes last, so that no hub starts on the store if this is interrupted.
    lost.sort(key=lambda entry: not entry.key.startswith(_EXPENDABLE))
    for txn in _transactions([*work, *lost]):
        if not (await store.audited(txn, store.etcd.commit(txn))).done:
            raise ConfigError("another hub is writing to this etcd; stop it before --replace-keys")
        for key in txn.writes:
            if section_of(key) == fmt.OBJECTS:
                log.warning("deleted %s, since keys are lost; apply it again", name_of(key))
