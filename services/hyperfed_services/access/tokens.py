"""The stored tokens. etcd has only a digest of each, so neither it nor a backup lets anyone in."""

import asyncio
import hashlib
import hmac
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from hyperfed.errors import AuthError, ConflictError, ForbiddenError, NotFoundError
from hyperfed_hub.wording import timestamp
from hyperfed_services.access.roles import Caller, Role
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import StoreFullError, Txn
from hyperfed_services.store.mirror import Delta, Mirror

PREFIX = "hft1."
NOT_VALID = "the token is not valid for this hub"
_DEFAULT_SECONDS = 90 * 24 * 3600
_SHOWN_EXPIRED_SECONDS = 30 * 24 * 3600
_MOST_SWEPT = 50


def name_in(token: str) -> str:
    return token.removeprefix(PREFIX).partition(".")[0]


def digest_of(token: str) -> str:
    # A token has 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


@dataclass(frozen=True)
class Grant:
    """Roles for the bearer of one token, or for a service account.

    A revoked one stays until it expires, or restoring an older backup would bring it back.
    """

    name: str
    roles: dict[str, str]
    created_by: str
    created_at: int
    expires_at: int
    revoked_at: int = 0
    service_account: str = ""
    digest: str = ""

    @cached_property
    def caller(self) -> Caller:
        roles = {namespace: Role[role.upper()] for namespace, role in self.roles.items()}
        return Caller(f"token:{self.name}", roles, self.expires_at)

    def lapse(self) -> str:
        """Why it no longer holds, if so."""
        if self.revoked_at:
            return f"the token {self.name} was revoked at {timestamp(self.revoked_at)}"
        if 0 < self.expires_at <= time.time():
            return f"the token {self.name} expired at {timestamp(self.expires_at)}"
        return ""

    def managed_by(self, caller: Caller) -> bool:
        return all(caller.allows(Role.ADMIN, namespace) for namespace in self.roles)


def account_name(service_account: str) -> str:
    """As Kubernetes calls it."""
    return "system:serviceaccount:" + service_account.replace("/", ":")


def _merged(name: str, callers: Iterable[Caller]) -> Caller:
    roles, ends = dict[str, Role](), list[float]()
    for caller in callers:
        roles |= {n: max(role, roles.get(n, role)) for n, role in caller.roles.items()}
        ends.append(caller.expires)
    return Caller(name, roles, min(filter(None, ends), default=0))


def _expiry(creator: Caller, now: int, ttl: int | None) -> int:
    """No token outlasts its creator, or an admin's could renew itself for ever."""
    limit = int(creator.expires)
    if ttl is None:
        return min(filter(None, (now + _DEFAULT_SECONDS, limit)))
    if limit and (not ttl or now + ttl > limit):
        raise ForbiddenError(
            f"{creator.name} expires at {timestamp(limit)}, and can't make a token that outlasts it"
        )
    return ttl and now + ttl


class Tokens:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._grants: dict[str, Grant] = {}
        self._by_account: dict[str, list[Grant]] = {}
        self.changed = asyncio.Event()
        """Set, and replaced, when any token changes."""
        mirror.listen(self._on_delta)

    def _on_delta(self, delta: Delta) -> None:
        if not (names := delta.plain.get(fmt.TOKENS)):
            return
        for name in names:
            self._grants.pop(name, None)
            if record := self._mirror.plain[fmt.TOKENS].get(name):
                self._grants[name] = Grant(**record)
        self._by_account = {}
        for grant in self._grants.values():
            if grant.service_account:
                self._by_account.setdefault(account_name(grant.service_account), []).append(grant)
        self.changed.set()
        self.changed = asyncio.Event()

    def grant_of(self, token: str) -> Grant | None:
        """Also one that has lapsed."""
        grant = self._grants.get(name_in(token))
        return grant if grant and hmac.compare_digest(grant.digest, digest_of(token)) else None

    def bearer(self, token: str) -> Caller:
        if not (grant := self.grant_of(token)):
            raise AuthError(NOT_VALID)
        if lapse := grant.lapse():
            raise AuthError(lapse)
        return grant.caller

    def account(self, name: str) -> Caller:
        """The roles of all grants to a service account. It says nothing about who is calling."""
        held = [grant.caller for grant in self._by_account.get(name, ()) if not grant.lapse()]
        if not held:
            raise AuthError(
                f"{name[:340]} has no role on this hub; "
                "an admin gives it one with `hyperfed token create --service-account`"
            )
        return _merged(name, held)

    def managed_by(self, caller: Caller) -> list[Grant]:
        return [grant for _, grant in sorted(self._grants.items()) if grant.managed_by(caller)]

    async def create(
        self, creator: Caller, name: str, roles: Mapping[str, str], ttl: int | None, account: str
    ) -> tuple[Grant, str]:
        """Returns the token too, which is empty for a service account."""
        now, key = int(time.time()), fmt.key(fmt.TOKENS, name)
        secret = "" if account else f"{PREFIX}{name}.{secrets.token_urlsafe(32)}"
        expires, digest = _expiry(creator, now, ttl), secret and digest_of(secret)
        grant = Grant(name, dict(roles), creator.name, now, expires, 0, account, digest)
        while True:
            if (old := self._grants.get(name)) and not (old.lapse() and old.managed_by(creator)):
                raise ConflictError(f"the name {name} is taken; revoke that token, or use another")
            txn = Txn(dict.fromkeys(self._long_expired(now)))
            txn.writes[key] = fmt.encode(asdict(grant))
            txn.expect = {written: self._mirror.revision_of(written) for written in txn.writes}
            if (await self._mirror.commit(txn)).done:
                return grant, secret
            await self._mirror.sync()

    def _long_expired(self, now: int) -> list[str]:
        old = (g for g in self._grants.values() if 0 < g.expires_at < now - _SHOWN_EXPIRED_SECONDS)
        return [fmt.key(fmt.TOKENS, grant.name) for grant in old][:_MOST_SWEPT]

    async def revoke(self, caller: Caller, name: str) -> None:
        mirror, key = self._mirror, fmt.key(fmt.TOKENS, name)
        while True:
            if not (grant := self._grants.get(name)):
                raise NotFoundError(f"there is no token {name[:63]}")
            if not grant.managed_by(caller):
                raise ForbiddenError(
                    f"{caller.name} may not revoke the token {name}: "
                    "that takes the role admin wherever the token has a role"
                )
            if grant.revoked_at:
                return
            record = fmt.encode(asdict(replace(grant, revoked_at=int(time.time()))))
            try:
                if (await mirror.commit(Txn({key: record}, {key: mirror.revision_of(key)}))).done:
                    return
            except StoreFullError:
                # A full etcd still deletes, and this may be the token that filled it.
                await mirror.witness(Txn({key: None}), mirror.etcd.delete(key))
                await mirror.sync()
                return
            await mirror.sync()
