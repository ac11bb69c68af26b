"""Serves as much of SPDY/3.1 as an API server and kubectl use with a kubelet.

No maintained Python library speaks it. Kubernetes' own has no flow control, and only the client
opens streams.
"""

import asyncio
import struct
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from aiohttp import web

from hyperfed_sandbox.standin.servers.channels import Channel

_CONTROL = 0x8003_0000
"""The control bit and the version, to which a frame adds its type."""
_SYN_STREAM, _SYN_REPLY, _RST_STREAM, _PING, _GOAWAY = (_CONTROL | n for n in (1, 2, 3, 6, 7))
_FIN = 1
_VERSION_HEADER = "X-Stream-Protocol-Version"

# The protocol fixes this dictionary for the compression of headers, byte for byte.
_WORDS = (
    b"options,head,post,put,delete,trace,accept,accept-charset,accept-encoding,accept-language,"
    b"accept-ranges,age,allow,authorization,cache-control,connection,content-base,"
    b"content-encoding,content-language,content-length,content-location,content-md5,"
    b"content-range,content-type,date,etag,expect,expires,from,host,if-match,if-modified-since,"
    b"if-none-match,if-range,if-unmodified-since,last-modified,location,max-forwards,pragma,"
    b"proxy-authenticate,proxy-authorization,range,referer,retry-after,server,te,trailer,"
    b"transfer-encoding,upgrade,user-agent,vary,via,warning,www-authenticate,method,get,status,"
    b"200 OK,version,HTTP/1.1,url,public,set-cookie,keep-alive,origin"
)
_DICTIONARY = b"".join(len(word).to_bytes(4) + word for word in _WORDS.split(b",")) + (
    b"100101201202205206300302303304305306307402405406407408409410411412413414415416417502504505"
    b"203 Non-Authoritative Information204 No Content301 Moved Permanently400 Bad Request"
    b"401 Unauthorized403 Forbidden404 Not Found500 Internal Server Error501 Not Implemented"
    b"503 Service UnavailableJan Feb Mar Apr May Jun Jul Aug Sept Oct Nov Dec 00:00:00 "
    b"Mon, Tue, Wed, Thu, Fri, Sat, Sun, GMTchunked,text/html,image/png,image/jpg,image/gif,"
    b"application/xml,application/xhtml+xml,text/plain,text/javascript,publicprivatemax-age="
    b"gzip,deflate,sdchcharset=utf-8charset=iso-8859-1,utf-,*,enq=0."
)


class Stream(Channel):
    def __init__(self, session: "Session", number: int, headers: dict[str, str]) -> None:
        super().__init__(partial(session.send, number, 0))
        self.number, self.headers = number, headers


class Session:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._inflater = zlib.decompressobj(zdict=_DICTIONARY)
        self._deflater = zlib.compressobj(zdict=_DICTIONARY)
        self._streams: dict[int, Stream] = {}
        self._opened = asyncio.Queue[Stream]()

    async def accept(self) -> Stream:
        return await self._opened.get()

    async def finish(self, *streams: Stream) -> None:
        for stream in streams:
            stream.discard()
            del self._streams[stream.number]
        for stream in streams:
            await self.send(stream.number, _FIN, b"")

    async def send(self, head: int, flags: int, body: bytes) -> None:
        self._put(head, flags, body)
        with suppress(OSError):
            await self._writer.drain()

    async def receive(self) -> None:
        """Pass frames to their streams until the client leaves, and then close the connection."""
        try:
            with suppress(OSError, asyncio.IncompleteReadError):
                while True:
                    head, rest = struct.unpack("!II", await self._reader.readexactly(8))
                    body = await self._reader.readexactly(rest & 0xFF_FFFF)
                    if head == _GOAWAY:
                        break
                    await self._take(head, rest >> 24, body)
        finally:
            self._writer.transport.abort()

    async def _take(self, head: int, flags: int, body: bytes) -> None:
        if head == _SYN_STREAM:
            number, headers = int.from_bytes(body[:4]), self._inflater.decompress(body[10:])
            self._streams[number] = opened = Stream(self, number, _parse_headers(headers))
            none = self._deflater.compress(bytes(4)) + self._deflater.flush(zlib.Z_SYNC_FLUSH)
            self._put(_SYN_REPLY, 0, body[:4] + none)
            self._opened.put_nowait(opened)
        elif head == _PING:
            self._put(_PING, 0, body)
        elif head == _RST_STREAM and (stream := self._streams.get(int.from_bytes(body[:4]))):
            stream.end()
        elif stream := self._streams.get(head):
            await stream.deliver(body)
            if flags & _FIN:
                stream.end()

    def _put(self, head: int, flags: int, body: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(struct.pack("!II", head, flags << 24 | len(body)) + body)


class _Takeover(asyncio.StreamReaderProtocol):
    """Reads a connection in place of aiohttp, which can upgrade only to a WebSocket."""

    def __init__(self, reader: asyncio.StreamReader, http: asyncio.BaseProtocol) -> None:
        super().__init__(reader)
        self._http = http

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._http.connection_lost(exc)


@asynccontextmanager
async def upgrade(request: web.Request, protocol: str) -> AsyncIterator[Session]:
    """Switch the connection to SPDY. The request's handler is cancelled when the client leaves."""
    offered = ",".join(request.headers.getall(_VERSION_HEADER, ())).replace(" ", "").split(",")
    if request.headers.get("Upgrade", "").upper() != "SPDY/3.1" or protocol not in offered:
        raise web.HTTPBadRequest(text=f"this needs an upgrade to SPDY/3.1 with {protocol}")
    if not (transport := request.transport):
        raise ConnectionResetError
    reader = asyncio.StreamReader()
    takeover = _Takeover(reader, request.protocol)
    transport.set_protocol(takeover)
    takeover.connection_made(transport)
    writer = asyncio.StreamWriter(transport, takeover, reader, asyncio.get_running_loop())
    writer.write(
        b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n"
        + f"{_VERSION_HEADER}: {protocol}\r\n\r\n".encode()
    )
    session = Session(reader, writer)
    receiving = asyncio.create_task(session.receive())
    try:
        yield session
        # If we closed first, unread input would reset the connection and cut the output short.
        await receiving
    finally:
        receiving.cancel()
        transport.abort()


def _parse_headers(block: bytes) -> dict[str, str]:
    texts, position = [], 4
    while position < len(block):
        start = position + 4
        position = start + int.from_bytes(block[position:start])
        texts.append(block[start:position].decode(errors="replace"))
    return dict(zip(texts[::2], texts[1::2], strict=False))
