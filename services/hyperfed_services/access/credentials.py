"""Holds the hub's keys, and issues and checks join tokens and agents' credentials.

The keys are in the data folder and not in etcd, so agents that have joined still get in when the
store is empty or old. etcd only says which of a cluster's credentials are outdated.
"""

import hashlib
import hmac
import re
import secrets
import socket
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import filelock

from hyperfed.errors import AuthError, ConfigError
from hyperfed.files import write_private
from hyperfed.jsontypes import Json
from hyperfed.registry import CLUSTER
from hyperfed_services.runtime.clock import SYSTEM_CLOCK, Clock
from hyperfed_services.runtime.pki import Authority
from hyperfed_services.store import format as fmt
from hyperfed_services.store.cipher import Cipher
from hyperfed_services.store.etcd import StoreFullError, Txn
from hyperfed_services.store.writer import StoreWriter

_JOIN_REFUSED = "the join token is unknown, used or expired; make a new one with `cluster join`"
_MAKER_ENDED = "the token that made this join token has ended; make a new one with `cluster join`"
_CREDENTIAL = re.compile(r"hfa[12]\.([^.]+)\.([0-9]{1,19})(?:\.([0-9]{1,19}))?\.[0-9a-f]{64}")
_RENEWAL_SECONDS = 24 * 3600
_LASTING = 2**62
ADMIN_FILE, RETIRED_FILE = "admin.token", "admin.retired"


class Credential(NamedTuple):
    cluster: str
    serial: int
    """Set when the cluster joins. Renewals keep it, so one write revokes them all."""
    issued: int
    """In milliseconds. 0 for a credential that doesn't expire."""

    @property
    def rank(self) -> tuple[int, int]:
        """Orders a cluster's credentials. Every renewal has a higher rank."""
        return self.serial, self.issued or _LASTING


def lowest_rank(record: Json) -> tuple[int, int]:
    """Returns the lowest rank that a cluster's credential record still accepts."""
    return record.get("serial", 0), record.get("issued", 0)


def _secret(path: Path) -> str:
    if not path.exists():
        write_private(path, secrets.token_urlsafe(32))
    return _read_secret(path)


def _read_secret(path: Path) -> str:
    try:
        value = path.read_text("utf-8").strip()
    except UnicodeDecodeError:
        raise ConfigError(f"{path} isn't text; make one with `openssl rand -hex 32`") from None
    if not value:
        raise ConfigError(f"{path} is empty")
    return value


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def retired_key(admin_token: str) -> str:
    """The store has this key once that token has been replaced."""
    return fmt.key(fmt.RETIRED, _digest(admin_token))


def shared_keys(pki: Path) -> tuple[Authority, str, bytes]:
    """Returns the CA, the admin token and the signing key, and makes any that is missing."""
    pki.mkdir(mode=0o700, parents=True, exist_ok=True)
    whole = all((pki / name).exists() for name in ("ca.crt", "admin.token", "agents.key"))
    # Replicas may start together on an empty folder, and a whole one may be read-only.
    with nullcontext() if whole else filelock.FileLock(pki / "lock", mode=0o600):
        authority = Authority(pki, "hyperfed")
        return authority, _secret(pki / "admin.token"), _secret(pki / "agents.key").encode()


class Keys:
    """The hub's secrets, made on first use."""

    def __init__(self, folder: Path, pki: Path | None = None) -> None:
        self._pki = pki or folder / "pki"
        self.authority, self.admin_token, self._signing_key = shared_keys(self._pki)
        self.identity = f"{socket.gethostname()}/{_secret(folder / 'hub.id')[:12]}"
        self.peer_token = hmac.new(self._signing_key, b"hub to hub", "sha256").hexdigest()
        self.fingerprint = _digest(self.authority.cert_pem.strip() + self.peer_token)

    def check_peer(self, token: str) -> None:
        if not hmac.compare_digest(token.encode(), self.peer_token.encode()):
            raise AuthError("only the hub's own processes may call this")

    def check_client(self, token: str) -> None:
        if not token:
            raise AuthError("this call needs a token")
        if not hmac.compare_digest(token.encode(), self.admin_token.encode()):
            raise AuthError("the token is not valid for this hub")

    def reload_admin_token(self) -> None:
        self.admin_token = _read_secret(self._pki / ADMIN_FILE)

    def retired_digests(self) -> list[str]:
        try:
            return re.findall("[0-9a-f]{64}", (self._pki / RETIRED_FILE).read_text("latin-1"))
        except FileNotFoundError:
            return []

    def cipher(self, *, plain: bool = False, clock: Clock = SYSTEM_CLOCK) -> Cipher:
        return Cipher(self._pki, self._signing_key, plain=plain, clock=clock)

    def credential(self, cluster: str, serial: int, issued: int = 0) -> str:
        parsed = f"hfa2.{cluster}.{serial}.{issued}" if issued else f"hfa1.{cluster}.{serial}"
        return f"{parsed}.{hmac.new(self._signing_key, parsed.encode(), 'sha256').hexdigest()}"

    def verify_credential(self, credential: str) -> Credential:
        if match := _CREDENTIAL.fullmatch(credential):
            parsed = Credential(match[1], int(match[2]), int(match[3] or 0))
            if hmac.compare_digest(credential.encode(), self.credential(*parsed).encode()):
                return parsed
        raise AuthError("this hub didn't issue the agent's credential")


class AgentCredentials:
    def __init__(self, store: StoreWriter, keys: Keys, clock: Clock, ttl: float = 0) -> None:
        """Without a `ttl`, credentials don't expire."""
        self._clock = clock
        self._store, self._cache, self._listers, self._keys, self._ttl = (
            store,
            store.cache,
            store.listers,
            keys,
            ttl,
        )

    def _lowest(self, cluster: str) -> tuple[int, int]:
        """Credentials of a lower rank are refused."""
        return lowest_rank(self._listers.credentials.get(cluster, {}))

    def _serial(self, cluster: str) -> int:
        return self._lowest(cluster)[0]

    def _uid(self, cluster: str) -> str:
        """Returns the Cluster object's UID. A join token is valid only for that UID."""
        stored = self._listers.objects[CLUSTER].get(("", cluster))
        return stored.uid if stored else ""

    def _next_serial(self, cluster: str) -> int:
        # The time keeps serials growing after the database has been emptied. One is left out
        # for `renewed`.
        return max(self._serial(cluster) + 2, int(self._clock.now() * 1000))

    def _forget(self, *, cluster: str = "") -> dict[str, bytes | None]:
        joins = self._listers.joins.items()
        stale = [k for k, j in joins if j["cluster"] == cluster or j["expires"] < self._clock.now()]
        return dict.fromkeys(fmt.key(fmt.JOINS, name) for name in stale[:50])

    def revocation(self, cluster: str) -> dict[str, bytes | None]:
        """Returns the writes that revoke a cluster's credentials and join tokens."""
        record = fmt.encode({"serial": self._next_serial(cluster)})
        return self._forget(cluster=cluster) | {fmt.key(fmt.CREDENTIALS, cluster): record}

    async def invite(self, cluster: str, expires: float, makers: Mapping[str, int]) -> str:
        """Stores a join token and returns its secret.

        It is valid while the store keys in `makers`, its creator's tokens, keep their revisions.
        """
        secret = secrets.token_urlsafe(24)
        join = {"cluster": cluster, "uid": self._uid(cluster), "expires": expires}
        record = fmt.encode(join | {"makers": makers or {retired_key(self._keys.admin_token): 0}})
        await self._store.commit(
            Txn(self._forget() | {fmt.key(fmt.JOINS, _digest(secret)): record})
        )
        return secret

    async def redeem(self, secret: str, nonce: str, renews: bool = False) -> tuple[str, str]:
        """Returns the cluster and its credential, which replaces any earlier one."""
        key = fmt.key(fmt.JOINS, _digest(secret))
        while True:
            entry = await self._store.etcd.get(key)
            join: Json = fmt.decode(entry.value) if entry.value else {}
            if not (join and nonce) or join["expires"] < self._clock.now():
                raise AuthError(_JOIN_REFUSED)
            cluster = join["cluster"]
            if not join.get("uid") or join["uid"] != self._uid(cluster):
                raise AuthError(_JOIN_REFUSED)
            if "nonce" in join:
                if join["nonce"] != _digest(nonce):
                    raise AuthError(_JOIN_REFUSED)
                issued = join["serial"] if renews and self._ttl else 0
                return cluster, self._keys.credential(cluster, join["serial"], issued)
            makers: dict[str, int] = join.get("makers", {})
            for maker, revision in makers.items():
                found = await self._store.etcd.get(maker)
                if (found.revision if found.value else 0) != revision:
                    raise AuthError(_MAKER_ENDED)
            serial = self._next_serial(cluster)
            writes: dict[str, bytes | None] = {
                key: fmt.encode(join | {"nonce": _digest(nonce), "serial": serial}),
                fmt.key(fmt.CREDENTIALS, cluster): fmt.encode({"serial": serial}),
            }
            await self._store.commit(Txn(writes, makers | {key: entry.revision}))

    def check_agent(self, credential: str) -> str:
        """Returns the cluster that the credential belongs to. Raises AuthError if it is invalid."""
        cluster, serial, issued = parsed = self._keys.verify_credential(credential)
        if serial < self._serial(cluster):
            raise AuthError(f"cluster {cluster} was removed or has joined anew; join it again")
        if parsed.rank < self._lowest(cluster):
            raise AuthError(
                f"a later credential of {cluster} is in use. If none of its agents has that, "
                "someone else had a copy of this one; join it again"
            )
        if issued and self._ttl and self._clock.now() > issued / 1000 + self._ttl:
            raise AuthError(
                f"the credential of {cluster} has expired; "
                "join it again, or raise the hub's --credential-ttl"
            )
        return cluster

    def renewal_in(self, credential: str) -> float | None:
        """Returns the seconds until the credential is due for renewal, or None for never."""
        issued = self._keys.verify_credential(credential).issued
        if not self._ttl:
            return 0 if issued else None
        return max(issued / 1000 + min(self._ttl / 3, _RENEWAL_SECONDS) - self._clock.now(), 0)

    def renewed(self, credential: str) -> str:
        """Returns a successor. The old one stays valid until that is used, in case it is lost."""
        cluster, serial, issued = self._keys.verify_credential(credential)
        if not self._ttl:
            return self._keys.credential(cluster, serial)
        # One that never expires gets a successor of a higher serial, whose first use ends it.
        later = max(int(self._clock.now() * 1000), issued + 1)  # Replicas' clocks differ.
        return self._keys.credential(cluster, serial + (not issued), later)

    def is_later(self, credential: str, other: str) -> bool:
        verify = self._keys.verify_credential
        return verify(credential).rank > verify(other).rank

    async def end_earlier(self, credential: str) -> None:
        """Revokes the cluster's earlier credentials, once its agent has used this one."""
        parsed = self._keys.verify_credential(credential)
        key = fmt.key(fmt.CREDENTIALS, parsed.cluster)
        record = fmt.encode({"serial": parsed.serial, "issued": parsed.rank[1]})
        with suppress(StoreFullError):
            while parsed.rank > self._lowest(parsed.cluster):
                txn = Txn({key: record}, {key: self._listers.revision_of(key)})
                if not (await self._store.commit(txn)).done:
                    await self._cache.sync()
