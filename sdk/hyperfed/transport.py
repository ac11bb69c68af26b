"""gRPC channels to a hub, and the join token that tells an agent which hub to trust."""

import base64
import ssl
from dataclasses import dataclass, field
from functools import lru_cache

import grpc

from hyperfed.errors import ConfigError

# The hub's CA signs nothing but the hub, so one name serves whatever address reaches it.
SERVER_NAME = "hub.hyperfed.internal"
MAX_MESSAGE_BYTES = 80 << 20
PART_BYTES = 1 << 20
"""Reports, orders and list pages are cut into parts of about this size."""

PROBLEMS_TRAILER = "hyperfed-problems-bin"
RETRY_TRAILER = "hyperfed-retry-after-ms"

CHANNEL_OPTIONS: tuple[tuple[str, int | str], ...] = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_metadata_size", 1 << 20),
    ("grpc.absolute_max_metadata_size", 1 << 20),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Otherwise a new channel inherits the backoff of an earlier one to the same address.
    ("grpc.use_local_subchannel_pool", 1),
)


# A frozen hub keeps its connections open. Only pings tell it from one that is busy.
_WATCHFUL = {
    "grpc.keepalive_time_ms": 2000,
    "grpc.keepalive_timeout_ms": 3000,
    "grpc.http2.ping_timeout_ms": 3000,
    "grpc.min_reconnect_backoff_ms": 3000,  # Despite its name, the time allowed for connecting.
}


def _options(plaintext: bool, watchful: bool) -> list[tuple[str, int | str]]:
    name = {} if plaintext else {"grpc.ssl_target_name_override": SERVER_NAME}
    return list({**dict(CHANNEL_OPTIONS), **name, **(_WATCHFUL if watchful else {})}.items())


def open_channel(
    address: str, ca_pem: str, *, plaintext: bool = False, watchful: bool = False
) -> grpc.aio.Channel:
    """Open a channel that trusts only `ca_pem`. Without TLS only if `plaintext` says so.

    The calls of a `watchful` one fail within about five seconds of the hub's freezing.
    """
    options = _options(plaintext, watchful)
    if plaintext:
        return grpc.aio.insecure_channel(address, options)
    return grpc.aio.secure_channel(address, _trusting(address, ca_pem), options)


def open_blocking_channel(
    address: str, ca_pem: str, *, plaintext: bool = False, watchful: bool = False
) -> grpc.Channel:
    options = _options(plaintext, watchful)
    if plaintext:
        return grpc.insecure_channel(address, options)
    return grpc.secure_channel(address, _trusting(address, ca_pem), options)


@lru_cache(maxsize=8)
def _check_pem(ca_pem: str) -> None:
    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=ca_pem)


def _trusting(address: str, ca_pem: str) -> grpc.ChannelCredentials:
    if not ca_pem:
        raise ConfigError(f"no CA is known for the hub at {address}, and plain text isn't allowed")
    try:
        _check_pem(ca_pem)
    except (ssl.SSLError, TypeError, ValueError):
        raise ConfigError(f"the CA for the hub at {address} is not a PEM certificate") from None
    return grpc.ssl_channel_credentials(ca_pem.encode())


def bearer(token: str) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),)


@dataclass(frozen=True, slots=True)
class JoinToken:
    """A single-use secret, with the CA that the agent pins before it reveals the secret."""

    secret: str = field(repr=False)
    ca_pem: str

    def encode(self) -> str:
        ca = base64.urlsafe_b64encode(ssl.PEM_cert_to_DER_cert(self.ca_pem)).decode()
        return f"hfj1.{self.secret}.{ca.rstrip('=')}"

    @classmethod
    def decode(cls, text: str) -> "JoinToken":
        try:
            version, secret, ca = text.strip().split(".")
            ca_pem = ssl.DER_cert_to_PEM_cert(base64.urlsafe_b64decode(ca + "=="))
            _check_pem(ca_pem)
            if version == "hfj1":
                return cls(secret, ca_pem)
        except (ValueError, ssl.SSLError):
            pass
        raise ConfigError(
            "the join token is damaged; copy all that `hyperfed cluster join` printed"
        )
