"""Serves BundleService, by which clients upload and download the bundles of their namespaces."""

from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

from hyperfed.bundles.limits import MAX_ARCHIVE_BYTES, MIB, UPLOAD_SECONDS
from hyperfed.errors import HyperfedError, InvalidError, RateLimitedError, UnavailableError
from hyperfed.v1 import bundle_pb2 as pb
from hyperfed.v1 import bundle_pb2_grpc as pb_grpc
from hyperfed_services.access.roles import Role, current_caller
from hyperfed_services.bundles.records import BundleId
from hyperfed_services.bundles.store import BundleStore
from hyperfed_services.rpc import Context
from hyperfed_services.runtime.clock import Clock

_STALL_SECONDS = 60
"""A peer that sends or takes nothing for this long is cut off, which frees its slot."""


async def send(context: Context, response: object, clock: Clock) -> None:
    try:
        async with clock.timeout(_STALL_SECONDS):
            await context.write(response)
    except TimeoutError:
        raise UnavailableError(f"the download stalled for {_STALL_SECONDS} s") from None


class _Incoming:
    """The messages of one upload."""

    def __init__(self, requests: AsyncIterator[pb.UploadBundleRequest], clock: Clock) -> None:
        self._requests, self._clock = aiter(requests), clock
        self._deadline = clock.monotonic() + UPLOAD_SECONDS

    async def next(self) -> pb.UploadBundleRequest | None:
        left = self._deadline - self._clock.monotonic()
        with suppress(TimeoutError):
            async with self._clock.timeout(min(left, _STALL_SECONDS)):
                if left > 0:
                    return await anext(self._requests, None)
        raise UnavailableError("the upload stalled, or took more than an hour")

    async def chunks(self, size: int) -> AsyncIterator[bytes]:
        left = size
        while request := await self.next():
            if not 0 < len(chunk := request.chunk) <= min(left, MIB):
                raise InvalidError(
                    f"send the {size} bytes that were offered, 1 MiB at most at once"
                )
            left -= len(chunk)
            yield chunk
        if left:
            raise InvalidError(f"the upload ended after {size - left} of {size} bytes")


class Bundles(pb_grpc.BundleServiceServicer):
    def __init__(self, bundles: BundleStore, clock: Clock) -> None:
        self._bundles, self._clock = bundles, clock

    async def OfferBundle(
        self, request: pb.OfferBundleRequest, context: Context
    ) -> pb.OfferBundleResponse:
        id_ = BundleId.checked(request.namespace, request.name)
        return pb.OfferBundleResponse(stored=await self._bundles.offer(id_, request.size))

    async def UploadBundle(
        self, request_iterator: AsyncIterator[pb.UploadBundleRequest], context: Context
    ) -> pb.UploadBundleResponse:
        incoming = _Incoming(request_iterator, self._clock)
        if not ((first := await incoming.next()) and first.HasField("offer")):
            raise InvalidError("an upload begins with its offer")
        offer = first.offer
        # The guard sees no message of a stream.
        current_caller().require(Role.SUBMITTER, offer.namespace or "default", "upload a bundle")
        id_, chunks = BundleId.checked(offer.namespace, offer.name), incoming.chunks(offer.size)
        try:
            await self._bundles.upload(id_, offer.size, chunks)
        except HyperfedError as error:
            # gRPC's asyncio client may lose the status of a call that ends while it writes.
            if offer.size <= MAX_ARCHIVE_BYTES and not isinstance(error, RateLimitedError):
                with suppress(HyperfedError):
                    async for _ in chunks:
                        pass
            raise
        return pb.UploadBundleResponse(namespace=id_.namespace, name=id_.digest)

    async def DownloadBundle(  # type: ignore[override]  # grpc.aio also takes writes to the context
        self, request: pb.DownloadBundleRequest, context: Context
    ) -> None:
        id_ = BundleId.checked(request.namespace, request.name)
        download = self._bundles.download(id_, request.offset, f"namespace {id_.namespace}")
        async with aclosing(download) as chunks:
            async for chunk, size in chunks:
                await send(context, pb.DownloadBundleResponse(chunk=chunk, size=size), self._clock)
