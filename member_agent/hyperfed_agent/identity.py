"""Who the agent is to the hub, and how it first becomes that."""

import asyncio
import hashlib
import itertools
import logging
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import filelock
import grpc
import orjson

from hyperfed.errors import AuthError, ConfigError
from hyperfed.files import write_private
from hyperfed.transport import JoinToken, open_channel
from hyperfed.v1.gateway_pb2 import JoinRequest, JoinResponse
from hyperfed.v1.gateway_pb2_grpc import GatewayServiceStub
from hyperfed_agent.backoff import jittered

log = logging.getLogger(__name__)

_IDENTITY_FILE = "identity.json"
_NONCE_FILE = "join-nonce"
_REFUSALS = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.UNIMPLEMENTED,
)
_UNTRUSTED = ("CERTIFICATE_VERIFY_FAILED", "Peer name", "Hostname Verification")


@dataclass(frozen=True, slots=True)
class Identity:
    cluster: str
    credential: str = field(repr=False)
    ca_pem: str
    member_id: str
    token_digest: str

    def came_from(self, token: JoinToken) -> bool:
        return self.token_digest == _digest(token)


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


def load(folder: Path) -> Identity | None:
    path = folder / _IDENTITY_FILE
    try:
        return Identity(**orjson.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"can't read {path}; delete it and join again ({error})") from error


async def join(
    folder: Path, hubs: Sequence[str], token: JoinToken, member_id: str, plaintext: bool
) -> Identity:
    """Trade the token for a credential, and save that. Waits for a hub that is down."""
    nonce_path = folder / _NONCE_FILE
    if not nonce_path.exists():
        write_private(nonce_path, secrets.token_urlsafe(32))
    request = JoinRequest(secret=token.secret, nonce=nonce_path.read_text())
    answer = await _call_join(hubs, token.ca_pem, request, plaintext)
    identity = Identity(answer.cluster, answer.credential, token.ca_pem, member_id, _digest(token))
    write_private(folder / _IDENTITY_FILE, orjson.dumps(asdict(identity)).decode())
    nonce_path.unlink()
    log.info("joined as cluster %s", identity.cluster)
    return identity


async def _call_join(
    hubs: Sequence[str], ca_pem: str, request: JoinRequest, plaintext: bool
) -> JoinResponse:
    untrusted: set[str] = set()
    addresses = itertools.cycle(hubs)
    failures = 0
    while True:
        address = next(addresses)
        try:
            async with open_channel(address, ca_pem, plaintext=plaintext) as channel:
                answer: JoinResponse = await GatewayServiceStub(channel).Join(request, timeout=15)
                return answer
        except grpc.aio.AioRpcError as error:
            details = error.details() or error.code().name
            if error.code() in _REFUSALS:
                raise AuthError(f"the hub at {address} refused to let us join: {details}") from None
            if any(sign in details for sign in _UNTRUSTED):
                untrusted.add(address)
            if untrusted == set(hubs):
                raise ConfigError(
                    f"the certificate of {address} isn't signed by the CA in the join token; "
                    "the token is from another hub, or something stands in between"
                ) from None
            log.warning("can't join through %s yet: %s", address, details)
        failures += 1
        await asyncio.sleep(jittered(failures, 0.1, 5))


def _digest(token: JoinToken) -> str:
    return hashlib.sha256(token.secret.encode()).hexdigest()
