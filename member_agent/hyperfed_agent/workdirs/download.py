"""Downloads a bundle from the hub into the cache, from where an earlier try has stopped.

Each download has a connection of its own, so that no heartbeat queues behind its bytes.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

import grpc

from hyperfed.bundles.limits import MAX_ARCHIVE_BYTES
from hyperfed.transport import ServerNames, bearer, open_channel
from hyperfed.v1.gateway_pb2 import FetchBundleRequest, FetchBundleResponse
from hyperfed.v1.gateway_pb2_grpc import GatewayServiceStub
from hyperfed_agent.connection.identity import Identity
from hyperfed_agent.core.workdirs.work import Bundle, Failure, Gravity
from hyperfed_agent.workdirs.files import BundleFiles

_SILENCE_SECONDS = 20
_WRONG_BYTES = Failure("what the hub sent doesn't match the bundle's hash")


class Downloader:
    def __init__(
        self, files: BundleFiles, hubs: Sequence[str], plaintext: bool, me: Callable[[], Identity]
    ) -> None:
        self._files, self._plaintext, self._me = files, plaintext, me
        self._hubs = deque(hubs)
        """The one that has last worked is first."""
        self._names = ServerNames(plaintext)

    async def download(self, bundle: Bundle) -> Failure | None:
        files = self._files
        try:
            if await files.is_whole(bundle):
                return None
            had = files.size(bundle)
            if failure := await self._from_any_hub(bundle):
                return failure._replace(forgiven=failure.forgiven or files.size(bundle) > had)
            if await files.is_whole(bundle):
                return None
            failure = _WRONG_BYTES
        except OSError as error:
            failure = Failure(f"the agent can't cache it: {error.strerror}", Gravity.LASTING)
        files.remove(bundle)
        return failure

    async def _from_any_hub(self, bundle: Bundle) -> Failure | None:
        failures = []
        for address in list(self._hubs):
            for name in self._names.of(address):
                try:
                    await self._fetch(bundle, address, name)
                except TimeoutError:
                    failures.append(Failure(f"the hub sent nothing for {_SILENCE_SECONDS} s"))
                except grpc.aio.AioRpcError as error:
                    if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                        self._files.remove(bundle)  # The offset may be beyond the end.
                    failures.append(_failure(error))
                    if self._names.failed(address, name, error.details() or ""):
                        continue
                else:
                    self._hubs.rotate(-self._hubs.index(address))
                    return None
                break
        return max(failures, key=lambda failure: (failure.gravity, failure.forgiven))

    async def _fetch(self, bundle: Bundle, address: str, name: str) -> None:
        me, offset = self._me(), self._files.size(bundle)
        request = FetchBundleRequest(namespace=bundle.namespace, name=bundle.digest, offset=offset)
        async with open_channel(address, me.ca_pem, plaintext=self._plaintext, name=name) as hub:
            call = GatewayServiceStub(hub).FetchBundle(request, metadata=bearer(me.credential))
            with self._files.appending(bundle) as file:
                while True:
                    async with asyncio.timeout(_SILENCE_SECONDS):
                        part = await call.read()
                    if not isinstance(part, FetchBundleResponse):
                        return
                    chunk = part.chunk
                    if (offset := offset + len(chunk)) > MAX_ARCHIVE_BYTES:
                        return  # Its hash will be wrong.
                    await asyncio.to_thread(file.write, chunk)


def _failure(error: grpc.aio.AioRpcError) -> Failure:
    code, words = error.code(), error.details() or error.code().name
    if code == grpc.StatusCode.NOT_FOUND:
        return Failure(words, Gravity.LASTING)
    busy = code == grpc.StatusCode.RESOURCE_EXHAUSTED
    return Failure(f"can't download it from the hub: {words}", forgiven=busy)
