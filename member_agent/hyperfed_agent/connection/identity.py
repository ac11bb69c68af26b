"""Joins the hub with a token, and keeps the resulting cluster name and credential.

The identity is stored in the state folder and in a Secret, so that any of the cluster's agents can
use it.
"""

import asyncio
import hashlib
import itertools
import logging
import re
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import filelock
import grpc
import orjson

from hyperfed.errors import AuthError, ConfigError
from hyperfed.files import write_private
from hyperfed.jitter import jittered
from hyperfed.transport import JoinToken, ServerNames, distrust, open_channel
from hyperfed.v1.gateway_pb2 import JoinRequest, JoinResponse
from hyperfed.v1.gateway_pb2_grpc import GatewayServiceStub
from hyperfed_agent.connection.identity_secret import IdentitySecret

log = logging.getLogger(__name__)

_IDENTITY_FILE = "identity.json"
_NONCE_FILE = "join-nonce"
_INSTANCE_FILE = "seat"
_JOIN_SECONDS = 10
_REFUSALS = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.UNIMPLEMENTED,
)


@dataclass(frozen=True, slots=True)
class Identity:
    cluster: str
    credential: str = field(repr=False)
    ca_pem: str
    member_id: str
    token_digest: str
    spent: tuple[str, ...] = ()
    """Digests of earlier tokens, which a standby may still have on its command line."""

    def came_from(self, token: JoinToken) -> bool:
        return _digest(token) in (self.token_digest, *self.spent)

    def succeeds(self, other: "Identity") -> bool:
        """Whether it is a later renewal of the same join."""
        same = (self.token_digest, self.member_id) == (other.token_digest, other.member_id)
        return same and _rank(self.credential) > _rank(other.credential)


def _rank(credential: str) -> tuple[float, float]:
    """A credential's serial and issue time. One that never expires is the last of its serial."""
    match = re.fullmatch(r"hfa[12]\.[^.]+\.(\d+)(?:\.(\d+))?\.\w+", credential, re.ASCII)
    return (int(match[1]), float(match[2] or "inf")) if match else (0, 0)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the state folder, and keep other agents out of it."""
    lock = filelock.FileLock(folder / "lock", blocking=False)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise ConfigError(f"another agent is using the state folder {folder}") from None
    except OSError as error:
        raise ConfigError(f"can't use the state folder {folder}: {error}") from error
    try:
        yield
    finally:
        lock.release()


def instance_name(folder: Path) -> str:
    """A name shared by the agents that run on this state folder, one after another."""
    path = folder / _INSTANCE_FILE
    if not path.exists():
        write_private(path, f"{socket.gethostname()}-{secrets.token_hex(6)}")
    return path.read_text(errors="replace")


def load(folder: Path) -> Identity | None:
    path = folder / _IDENTITY_FILE
    try:
        return _decode(path.read_bytes(), str(path))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(f"can't read {path}; delete it and join again ({error})") from error


def _decode(data: bytes, source: str) -> Identity:
    try:
        fields = orjson.loads(data)
        return Identity(**fields | {"spent": tuple(fields.get("spent", ()))})
    except (ValueError, TypeError, AttributeError) as error:
        raise ConfigError(f"can't read {source}; delete it and join again ({error})") from error


async def establish(
    folder: Path,
    secret: IdentitySecret,
    hubs: Sequence[str],
    token: JoinToken | None,
    member_id: str,
    plaintext: bool,
) -> Identity:
    """Load the cluster's identity, or join to get one, and save it to the folder and the Secret.

    The Secret is written first, so it is the older copy only after a restore. If the hub is down,
    this waits for it.
    """
    saved, entries = load(folder), await secret.read()
    shared = None
    if _IDENTITY_FILE in entries:
        shared = _decode(entries[_IDENTITY_FILE], f"the {secret.ref}")
    if shared and shared.member_id != member_id:  # Restored from another cluster's backup.
        shared, entries = None, {}
    known = [found for found in (shared, saved) if found]
    nonce_path = folder / _NONCE_FILE
    if token and not any(found.came_from(token) for found in known):
        own = nonce_path.read_text() if nonce_path.exists() else secrets.token_urlsafe(32)
        nonce = entries.get(_NONCE_FILE, b"").decode(errors="replace") or own
        await secret.write(entries | {_NONCE_FILE: nonce.encode()})
        write_private(nonce_path, nonce)
        request = JoinRequest(secret=token.secret, nonce=nonce, renews=True)
        answer = await _call_join(hubs, token.ca_pem, request, plaintext)
        spent = tuple(dict.fromkeys(d for old in known for d in (*old.spent, old.token_digest)))
        me = Identity(
            answer.cluster, answer.credential, token.ca_pem, member_id, _digest(token), spent
        )
        log.info("joined as cluster %s", me.cluster)
    elif known:
        me = known[-1] if known[-1].succeeds(known[0]) else known[0]
    else:
        raise ConfigError(
            f"neither the state folder {folder} nor the {secret.ref} holds an identity; "
            "give it a token from `hyperfed cluster join`"
        )
    encoded = orjson.dumps(asdict(me))
    if me != shared:
        await secret.write({_IDENTITY_FILE: encoded})
    if me != saved:
        write_private(folder / _IDENTITY_FILE, encoded.decode())
        nonce_path.unlink(missing_ok=True)
    return me


async def read_shared(secret: IdentitySecret) -> Identity | None:
    data = (await secret.read()).get(_IDENTITY_FILE)
    return _decode(data, f"the {secret.ref}") if data else None


async def save_renewed(folder: Path, secret: IdentitySecret, me: Identity) -> None:
    """Save an identity with a renewed credential. Only the leader may call this."""
    entries, encoded = await secret.read(), orjson.dumps(asdict(me))
    shared = entries.get(_IDENTITY_FILE)
    if shared and _decode(shared, f"the {secret.ref}").token_digest != me.token_digest:
        raise ConfigError(f"the {secret.ref} holds the identity of another join")
    await secret.write(entries | {_IDENTITY_FILE: encoded})
    write_private(folder / _IDENTITY_FILE, encoded.decode())


async def _call_join(
    hubs: Sequence[str], ca_pem: str, request: JoinRequest, plaintext: bool
) -> JoinResponse:
    untrusted: set[str] = set()
    addresses, names = itertools.cycle(hubs), ServerNames(plaintext)
    failures = 0
    while True:
        address, told = next(addresses), dict[str, str]()
        for name in names.of(address):
            try:
                async with open_channel(address, ca_pem, plaintext=plaintext, name=name) as channel:
                    answer: JoinResponse = await GatewayServiceStub(channel).Join(
                        request, timeout=_JOIN_SECONDS
                    )
                    return answer
            except grpc.aio.AioRpcError as error:
                told[name] = details = error.details() or error.code().name
                if error.code() in _REFUSALS and not distrust(address, {name: details}):
                    refusal = f"the hub at {address} refused to let us join: {details}"
                    raise AuthError(refusal) from None
                if not names.failed(address, name, details):
                    told = {name: details}
                    break
        fault = distrust(address, told)
        if not fault and all("CERTIFICATE_VERIFY_FAILED" in text for text in told.values()):
            fault = (
                f"the certificate of {address} isn't signed by the CA in the join token; "
                "the token is from another hub, or something stands in between"
            )
        if fault:
            untrusted.add(address)
            if untrusted == set(hubs):
                raise ConfigError(fault)
        log.warning("can't join through %s yet: %s", address, fault or details)
        failures += 1
        await asyncio.sleep(jittered(1 if failures % len(hubs) else failures // len(hubs), 0.1, 5))


def _digest(token: JoinToken) -> str:
    return hashlib.sha256(token.secret.encode()).hexdigest()
