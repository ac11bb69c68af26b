"""Gives the client its methods that upload and download bundles."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING

from hyperfed import errors
from hyperfed.bundles.limits import CHUNK_BYTES, UPLOAD_SECONDS
from hyperfed.client.maintenance import replacing
from hyperfed.client.retries import RECONNECT_SECONDS, Caller
from hyperfed.v1 import bundle_pb2 as pb

if TYPE_CHECKING:
    from hyperfed.bundles.packing import Bundle

Progress = Callable[[int, int], object]
"""Takes the bytes that have been transferred, and their total."""

_SPARE_TRIES = 2
"""How often an upload is tried besides once for each hub."""


class _Upload:
    """The requests of one upload. gRPC takes them in a task or thread of its own."""

    def __init__(
        self, bundle: "Bundle", offer: pb.OfferBundleRequest, progress: Progress | None
    ) -> None:
        self._bundle, self._offer, self._progress = bundle, offer, progress
        self.failure: Exception | None = None
        """What reading or `progress` raised, which gRPC would hide."""
        self.abandoned = False

    def __call__(self) -> Iterator[pb.UploadBundleRequest]:
        yield pb.UploadBundleRequest(offer=self._offer)
        size = self._bundle.size
        try:
            for offset in range(0, size, CHUNK_BYTES):
                if self.abandoned:
                    return
                yield pb.UploadBundleRequest(chunk=self._bundle.read(offset, CHUNK_BYTES))
                if self._progress and not self.abandoned:
                    self._progress(min(offset + CHUNK_BYTES, size), size)
        except Exception as error:
            self.failure = error


class BundleCalls(Caller):
    async def upload_bundle(
        self, bundle: "Bundle", *, namespace: str | None = None, progress: Progress | None = None
    ) -> bool:
        """Store a bundle in the namespace. Return False if that had it, so that nothing was sent.

        `progress` may be called in another thread. It starts again if the upload does.
        """
        offer = pb.OfferBundleRequest(
            namespace=namespace or self.namespace, name=bundle.digest, size=bundle.size
        )
        started, tries, sent = time.monotonic(), len(self.config.hubs) + _SPARE_TRIES, False
        # The offer waits for a hub that answers, and finds an upload whose answer was lost.
        while not (await self._call("OfferBundle", offer)).stored:
            try:
                sent = True
                await self._upload(_Upload(bundle, offer, progress))
                break
            except errors.RateLimitedError as error:
                await self._wait_for_rate_limit(error, started)
            except errors.UnavailableError:
                if not (tries := tries - 1):
                    raise
                await self._connection.pause()
        return sent

    async def _upload(self, upload: _Upload) -> None:
        try:
            await self._connection.send("UploadBundle", upload, UPLOAD_SECONDS)
        finally:
            upload.abandoned = True
            if upload.failure:
                raise upload.failure from None

    async def download_bundle(
        self,
        digest: str,
        path: str | os.PathLike[str],
        *,
        namespace: str | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Save a bundle's archive, whole and checked by its hash or not at all."""
        request = pb.DownloadBundleRequest(namespace=namespace or self.namespace, name=digest)
        hashed, heard, untried = hashlib.sha256(), time.monotonic(), len(self.config.hubs)
        with replacing(Path(path)) as file:
            while True:
                try:
                    stream = self._connection.stream("DownloadBundle", request, None)
                    async with aclosing(stream) as responses:
                        async for response in responses:
                            file.write(response.chunk)
                            hashed.update(response.chunk)
                            request.offset += len(response.chunk)
                            heard, untried = time.monotonic(), len(self.config.hubs)
                            if progress:
                                progress(request.offset, response.size)
                    break
                except errors.RateLimitedError as error:
                    await self._wait_for_rate_limit(error, heard)
                except errors.UnavailableError:
                    untried -= 1
                    if untried < 0 and time.monotonic() - heard > RECONNECT_SECONDS:
                        raise
                    await self._connection.pause()
            if f"sha256:{hashed.hexdigest()}" != digest:
                raise errors.HyperfedError(f"what the hub sent doesn't have the hash {digest}")
