"""Listens on the server's port, and passes on the requests that it admits. It runs in the watchdog's process.

tritonserver cannot have the port itself. It takes its token on the command line, reads a whole body before it looks at
the token, and has no limit on a body's size. It also copies each request to /dev/shm, which may be as small as 64 MB.
So it listens on a private Unix socket, and large requests go around it, to large_requests.py. Triton runs one batch
at a time, so on a server whose reward functions have several workers, a request that would have to wait goes there too.
"""

import re
import socket
import zlib
from collections.abc import AsyncIterator, Mapping

import aiohttp
from aiohttp import web

from aligner.serving.triton.admission import FrontEndSettings, HttpRefusal
from aligner.serving.triton.heap import release_free_memory
from aligner.serving.triton.scratch import TritonScratch

_TRITON_BYTES = 2 * 2**20  # of all the bodies that are in Triton at one time, which bounds its use of /dev/shm
_CHUNK_BYTES = 2**18
_DISCARD_SECONDS = 30.0  # most clients read a refusal only after they have sent the body, so that is thrown away
_KEEP_ALIVE_SECONDS = 365 * 86400.0  # PyTriton's clients keep a connection however long it is idle
_INFER_PATH = re.compile(r"/v2/models/[\w.-]+(/versions/1)?/infer", re.ASCII)
_REQUEST_HEADERS = ("Content-Type", "Accept-Encoding", "Inference-Header-Content-Length")
_REPLY_HEADERS = ("Content-Type", "Content-Encoding", "Inference-Header-Content-Length")


class FrontEnd:
    def __init__(self, settings: FrontEndSettings, scratch: TritonScratch) -> None:
        self._settings = settings
        self._triton = _session(scratch.triton_socket)
        self._large_requests = _session(scratch.large_request_socket)
        self._bytes_in_triton = 0
        self._should_release_memory = False

    async def __aenter__(self) -> "FrontEnd":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._triton.close()
        await self._large_requests.close()

    async def triton_is_ready(self) -> bool:
        try:
            async with self._triton.get("/v2/health/ready") as reply:
                return reply.ok
        except aiohttp.ClientError:
            return False

    def release_memory_if_due(self) -> None:
        if self._should_release_memory:
            self._should_release_memory = False
            release_free_memory()

    async def listen(self) -> None:
        server = web.Server(
            self._handle,
            access_log=None,
            auto_decompress=False,
            lingering_time=_DISCARD_SECONDS,
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
        )
        runner = web.ServerRunner(server)
        await runner.setup()
        await web.SockSite(runner, _listener(self._settings.host, self._settings.port), backlog=1024).start()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            self._settings.check_access(request.method, request.rel_url.raw_path, request.headers, request.body_exists)
            self._settings.check_size(request.content_length or 0)
            if request.headers.get("Expect", "").lower() == "100-continue":
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                request.writer.output_size = 0  # aiohttp would take that line for the start of the reply
            return await self._route(request, await self._read_body(request))
        except HttpRefusal as refusal:
            return _error_reply(refusal.status, str(refusal))
        except (aiohttp.ClientError, web.RequestPayloadError, ConnectionError):
            return _error_reply(503, "a connection was lost")
        finally:
            if request.content.total_bytes > _CHUNK_BYTES or "Content-Encoding" in request.headers:
                self._should_release_memory = True

    async def _read_body(self, request: web.BaseRequest) -> list[bytes]:
        """A body that is chunked or compressed does not state its size, so it is counted as it arrives."""
        chunks: AsyncIterator[bytes] = request.content.iter_any()
        if request.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate"):
            chunks = _decompressed(chunks)
        body = []
        size = 0
        async for chunk in chunks:
            size += len(chunk)
            self._settings.check_size(size)
            body.append(chunk)
        return body

    async def _route(self, request: web.BaseRequest, body: list[bytes]) -> web.Response:
        size = sum(map(len, body))
        would_wait = self._settings.overlaps_requests and self._bytes_in_triton > 0
        if (would_wait or self._bytes_in_triton + size > _TRITON_BYTES) and _INFER_PATH.fullmatch(
            request.rel_url.raw_path
        ):
            return await _forward(self._large_requests, request, body)
        self._bytes_in_triton += size
        try:
            return await _forward(self._triton, request, body)
        finally:
            self._bytes_in_triton -= size


def _session(socket_path: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        "http://localhost",
        connector=aiohttp.UnixConnector(socket_path, limit=0),
        timeout=aiohttp.ClientTimeout(),  # none: the deadline is the client's
        auto_decompress=False,
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
    )


def _listener(host: str, port: int) -> socket.socket:
    """IPv4 is preferred, as it was when the port was claimed."""
    family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
    return socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")


async def _decompressed(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    decompressor = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)  # gzip or deflate, as the data says
    async for chunk in chunks:
        try:
            while output := decompressor.decompress(chunk, _CHUNK_BYTES):
                yield output
                chunk = decompressor.unconsumed_tail
        except zlib.error as error:
            raise HttpRefusal(400, f"the body cannot be decompressed: {error}") from None
        if decompressor.unused_data:
            raise HttpRefusal(400, "the body goes on after the end of its compressed data")


async def _forward(session: aiohttp.ClientSession, request: web.BaseRequest, body: list[bytes]) -> web.Response:
    size = sum(map(len, body))
    headers = _selected(request.headers, _REQUEST_HEADERS) | {"Content-Length": str(size)}
    data = b"".join(body) if size <= _CHUNK_BYTES else _drained(body)
    async with session.request(request.method, request.rel_url, headers=headers, data=data) as reply:
        content = await reply.read()
    return web.Response(status=reply.status, body=content, headers=_selected(reply.headers, _REPLY_HEADERS))


async def _drained(body: list[bytes]) -> AsyncIterator[bytes]:
    """Each chunk is freed once it has been sent."""
    body.reverse()
    while body:
        yield body.pop()


def _selected(headers: Mapping[str, str], names: tuple[str, ...]) -> dict[str, str]:
    return {name: headers[name] for name in names if name in headers}


def _error_reply(status: int, message: str) -> web.Response:
    reply = web.json_response({"error": message}, status=status)
    reply.force_close()  # the body may be unread
    return reply
