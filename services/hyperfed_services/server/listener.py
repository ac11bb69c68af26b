"""The port on which a hub serves gRPC."""

import logging
import socket
from contextlib import suppress

import grpc

from hyperfed.errors import ConfigError
from hyperfed.transport import SERVER_NAME, host_of
from hyperfed_services.access.credentials import Keys
from hyperfed_services.runtime.pki import LOOPBACK
from hyperfed_services.settings import HubSettings

log = logging.getLogger(__name__)


class Listener:
    """It is checked at once, but opened only by `serve`, unless the system is to pick its number.

    Agents would queue at a port that isn't served yet, and give up just as their turn comes.
    """

    def __init__(self, server: grpc.aio.Server, settings: HubSettings, keys: Keys) -> None:
        self._server, self._listen = server, settings.listen
        host, _, digits = settings.listen.rpartition(":")
        self._tls = _credentials(settings, keys, host.strip("[]"))
        self._fixed = int(digits)
        if self._fixed and not _is_free(host.strip("[]"), self._fixed):
            raise self._refusal()
        number = self._fixed or self._open()
        dialled = "127.0.0.1" if host in ("0.0.0.0", "[::]") else host
        self.address = settings.advertise or f"{dialled}:{number}"
        """What others dial."""

    async def serve(self) -> None:
        if self._fixed:
            self._open()
        await self._server.start()

    def _open(self) -> int:
        try:
            if self._tls is not None:
                return self._server.add_secure_port(self._listen, self._tls)
            return self._server.add_insecure_port(self._listen)
        except RuntimeError:
            raise self._refusal() from None

    def _refusal(self) -> ConfigError:
        return ConfigError(f"can't listen on {self._listen}; is it in use?")


def _credentials(settings: HubSettings, keys: Keys, host: str) -> grpc.ServerCredentials | None:
    if settings.plaintext:
        log.warning("serving without TLS: tokens and Secrets can be read on the way")
        return None
    dialled = settings.advertise, settings.load_balancer, *settings.replicas, *settings.gateways
    named = [*map(host_of, dialled), host, *settings.tls_sans]
    hosts = dict.fromkeys([SERVER_NAME, *LOOPBACK, *filter(None, named)])
    tls = keys.authority.issue("hub", list(hosts), into=settings.data_dir / "tls")
    return grpc.ssl_server_credentials([(tls.key.read_bytes(), tls.cert.read_bytes())])


def _is_free(host: str, number: int) -> bool:
    """On any of the host's addresses, which is enough for gRPC. Its wildcards mean both kinds."""
    name = None if host in ("0.0.0.0", "::") else host
    with suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(name, number, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        for family, kind, _, _, address in found:
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(address)
                return True
    return False
