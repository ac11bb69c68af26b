"""Sends requests to one Kubernetes API server."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Literal, NamedTuple, Self

import aiohttp
import orjson

from hyperfed import __version__
from hyperfed.errors import ConfigError, HyperfedError
from hyperfed.jsontypes import Json
from hyperfed.kube import credentials
from hyperfed.kube.credentials import Credentials
from hyperfed.kube.login import Login
from hyperfed.kube.pauses import Pauses, retry_after

Params = Mapping[str, str]
Socket = aiohttp.ClientWebSocketResponse[Literal[True]]

REQUEST_SECONDS = 30
OVERDUE_SECONDS = 15
_CHUNK_BYTES = 32 << 10
_JSON = "application/json"
_HEADERS = {"Accept": _JSON, "User-Agent": f"hyperfed/{__version__}"}
_CONNECT_SECONDS = 10


class KubeError(HyperfedError):
    """A request failed. With `status` 0 no answer came, so a write may still have happened."""

    def __init__(self, status: int, reason: str, message: str, details: Json | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        self.message = message
        self.details = details or {}
        self.retry_after = 0.0
        """Seconds for which the client fails the same request, as the server has asked."""

    @classmethod
    def of(cls, status: Json, code: int = 500) -> Self:
        """Build the error from a Kubernetes Status object."""
        code = status.get("code") or code
        message = status.get("message") or f"HTTP {code}"
        return cls(code, status.get("reason") or "", message, status.get("details"))


class ClockOffset(NamedTuple):
    """Bounds on what must be added to `time.monotonic()` to get the API server's time."""

    least: float
    most: float


class KubeClient:
    """A client of one API server. Paths are like "/api/v1/nodes". Every failure is a KubeError."""

    def __init__(self, kubeconfig: Path | None, context: str | None, first: Credentials) -> None:
        self._login = Login(kubeconfig, context, first)
        self._pauses = Pauses()
        self._dated = ("", 0.0, 0.0)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    @classmethod
    async def open(
        cls, kubeconfig: Path | None, context: str | None = None, *, allow_plaintext: bool = False
    ) -> Self:
        """Load a kubeconfig, or the pod's own credentials for None. This contacts no server."""
        first = await credentials.load(kubeconfig, context)
        if first.tls is None and not allow_plaintext:
            raise ConfigError(f"{first.server} has no TLS, and plain text wasn't asked for")
        return cls(kubeconfig, context, first)

    async def close(self) -> None:
        await self._login.close()
        await self._session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def clock_offset(self) -> ClockOffset:
        """Estimate the offset from the latest Date header or, failing that, from our own clock."""
        header, sent, received = self._dated
        try:
            date = parsedate_to_datetime(header).timestamp()
        except ValueError:
            offset = time.time() - time.monotonic()
            return ClockOffset(offset, offset)
        return ClockOffset(date - received, date + 1 - sent)

    async def get(self, path: str, params: Params | None = None) -> Json:
        return await self._call("GET", path, params)

    async def create(
        self, path: str, obj: Json, dry_run: bool = False, *, strict: bool = False
    ) -> Json:
        """With `strict`, a field that the server doesn't know is an error, and isn't dropped."""
        params = _validation(strict) | ({"dryRun": "All"} if dry_run else {})
        return await self._call("POST", path, params, obj)

    async def replace(self, path: str, obj: Json, *, strict: bool = False) -> Json:
        return await self._call("PUT", path, _validation(strict), obj)

    async def patch(
        self,
        path: str,
        body: Json | list[Json],
        kind: Literal["merge", "json"] = "merge",
        *,
        strict: bool = False,
    ) -> Json:
        content_type = f"application/{kind}-patch+json"
        return await self._call("PATCH", path, _validation(strict), body, content_type)

    async def delete(
        self,
        path: str,
        uid: str | None = None,
        propagation: str = "Background",
        grace_seconds: int | None = None,
    ) -> Json:
        options: Json = {"propagationPolicy": propagation}
        if uid is not None:
            options["preconditions"] = {"uid": uid}
        if grace_seconds is not None:
            options["gracePeriodSeconds"] = grace_seconds
        return await self._call("DELETE", path, None, options)

    @asynccontextmanager
    async def watch(
        self, path: str, params: Params, seconds: int
    ) -> AsyncIterator[AsyncIterator[Json]]:
        """Yield events until the server ends the watch. One that outlasts `seconds` is dead."""
        query = {**params, "watch": "true", "timeoutSeconds": str(seconds)}
        limit = seconds + OVERDUE_SECONDS
        async with self._request("GET", path, query, None, _JSON, limit) as response:
            events = _events(response)
            try:
                yield events
            finally:
                await events.aclose()

    @asynccontextmanager
    async def stream(self, path: str, params: Params) -> AsyncIterator[AsyncIterator[bytes]]:
        """Stream a body that isn't JSON and may be endless. Only its start has a deadline."""
        try:
            async with (
                asyncio.timeout(REQUEST_SECONDS) as deadline,
                self._request("GET", path, params, None, _JSON, None) as response,
            ):
                deadline.reschedule(None)
                yield response.content.iter_chunked(_CHUNK_BYTES)
        except TimeoutError:
            raise KubeError(0, "Unreachable", f"no answer came in {REQUEST_SECONDS} s") from None

    async def tail(self, path: str, params: Params) -> bytes:
        """Return a body that isn't JSON, or only the end of a long one."""
        body = b""
        async with self.stream(path, params) as chunks:
            async for chunk in chunks:
                body = body[-2 * _CHUNK_BYTES :] + chunk
        return body

    @asynccontextmanager
    async def socket(
        self, path: str, query: Sequence[tuple[str, str]], protocols: Sequence[str]
    ) -> AsyncIterator[Socket]:
        """Open a WebSocket with one of `protocols`. Leaving the block drops its connection.

        Its reader gets pongs, and must answer pings.
        """

        async def upgraded(
            request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
        ) -> aiohttp.ClientResponse:
            # By itself, aiohttp would follow a redirect and discard the message of a refusal.
            response = await send(request)
            if response.status != 101:
                async with response:
                    raise await self._refused("GET", path, response)
            stack.callback(response.close)
            # When a connection ends, uvloop drops what it has read ahead and not yet decrypted.
            transport = response.connection and response.connection.transport
            if limit_reading_ahead := getattr(transport, "set_read_buffer_limits", None):
                limit_reading_ahead(high=1, low=0)
            return response

        async def connect(now: Credentials) -> Socket:
            return await session.ws_connect(
                now.server + path,
                params=query,
                protocols=protocols,
                autoping=False,
                headers={"Authorization": now.authorization} if now.authorization else {},
                ssl=now.tls or True,
                server_hostname=now.server_name,
                proxy=now.proxy,
            )

        await self._check_pause("GET", path)
        session = aiohttp.ClientSession(
            headers=_HEADERS,
            middlewares=[upgraded],
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        )
        async with session, AsyncExitStack() as stack:
            used = self._login.current()
            try:
                async with asyncio.timeout(REQUEST_SECONDS):
                    try:
                        socket = await connect(used)
                    except KubeError as refusal:
                        if refusal.status != 401:
                            raise
                        socket = await connect(await self._login.replacing(used))
            except (aiohttp.ClientError, OSError) as error:
                raise KubeError(0, "Unreachable", _unreachable(used, error)) from error
            if socket.protocol is None:
                message = f"the API server speaks none of {', '.join(protocols)}"
                raise KubeError(501, "NotImplemented", message)
            yield socket

    async def _call(
        self,
        method: str,
        path: str,
        params: Params | None,
        body: object = None,
        content_type: str = _JSON,
    ) -> Json:
        data = None if body is None else orjson.dumps(body)
        query = params or {}
        if method != "GET":
            # Once we stop waiting, the server should stop trying.
            query = {**query, "timeout": f"{REQUEST_SECONDS - 2}s"}
        sent = time.monotonic()
        async with self._request(method, path, query, data, content_type, REQUEST_SECONDS) as reply:
            self._dated = (reply.headers.get("Date", ""), sent, time.monotonic())
            answer: Json = orjson.loads(await reply.read())
            return answer

    @asynccontextmanager
    async def _request(
        self,
        method: str,
        path: str,
        query: Params,
        data: bytes | None,
        kind: str,
        seconds: float | None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async def send(now: Credentials) -> aiohttp.ClientResponse:
            headers = {"Content-Type": kind}
            if now.authorization:
                headers["Authorization"] = now.authorization
            return await self._session.request(
                method,
                now.server + path,
                params=query,
                data=data,
                headers=headers,
                ssl=now.tls or True,
                server_hostname=now.server_name,
                proxy=now.proxy,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS),
            )

        await self._check_pause(method, path)
        used = self._login.current()
        try:
            response = await send(used)
            if response.status == 401:
                response.release()
                response = await send(await self._login.replacing(used))
            async with response:
                if response.status >= 300:
                    raise await self._refused(method, path, response)
                yield response
        except (aiohttp.ClientError, OSError, orjson.JSONDecodeError) as error:
            raise KubeError(0, "Unreachable", _unreachable(used, error)) from error

    async def _check_pause(self, method: str, path: str) -> None:
        # Fail instead of waiting: after the pause, the caller may have lost the right to write.
        if left := self._pauses.left(method, path):
            await asyncio.sleep(0)
            refusal = KubeError(429, "TooManyRequests", "the API server has asked for a pause")
            refusal.retry_after = left
            raise refusal

    async def _refused(self, method: str, path: str, response: aiohttp.ClientResponse) -> KubeError:
        refusal = _refusal(response.status, await response.read())
        refusal.retry_after = retry_after(response.status, response.headers)
        if refusal.retry_after:
            self._pauses.begin(method, path, refusal.retry_after)
        return refusal


def _unreachable(used: Credentials, error: Exception) -> str:
    cause = str(error) or "it didn't answer in time"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        cause = f"it answers {error.status}"  # The error's own text has the proxy's password.
    elif isinstance(error, aiohttp.WSServerHandshakeError):
        cause = error.message  # The error's own text has the URL, and so a command's arguments.
    way = f" through the proxy {used.proxy.origin()}" if used.proxy else ""
    return f"can't reach {used.server}{way}: {cause}"


def _validation(strict: bool) -> dict[str, str]:
    return {"fieldValidation": "Strict"} if strict else {}


async def _events(response: aiohttp.ClientResponse) -> AsyncGenerator[Json]:
    # aiohttp's own line reader refuses long lines, and an object may take megabytes.
    partial: list[bytes] = []
    async for chunk in response.content.iter_any():
        *lines, rest = chunk.split(b"\n")
        for line in lines:
            whole = b"".join((*partial, line))
            partial.clear()
            if whole:
                yield orjson.loads(whole)
        partial.append(rest)


def _refusal(code: int, body: bytes) -> KubeError:
    try:
        status = orjson.loads(body)
    except orjson.JSONDecodeError:
        status = None
    if not isinstance(status, dict) or status.get("kind") != "Status":
        status = {"message": body[:500].decode(errors="replace").strip()}
    return KubeError.of(status, code)
