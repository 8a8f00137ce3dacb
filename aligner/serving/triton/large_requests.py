"""Answers the requests that are too large to pass through Triton's shared memory. It runs in the server's process.

The front end sends them here, after it has checked their token and size. Each is answered alone: it fills its
micro-batches without being merged with others. Requests that overlap (`Endpoint.overlaps_requests`) come here too.
"""

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer

from aligner.serving.request_checks import BadRequest
from aligner.serving.triton.binding import EndpointRunner
from aligner.serving.triton.heap import release_free_memory
from aligner.serving.triton.http_tensors import InferReply, encode_reply, parse_request

_JSON_SIZE_HEADER = "Inference-Header-Content-Length"


class LargeRequestServer(ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, socket_path: str, runners: Mapping[str, EndpointRunner]) -> None:
        super().__init__(socket_path, _LargeRequestHandler)
        self.runners = runners


@contextmanager
def serving_large_requests(socket_path: str, runners: Mapping[str, EndpointRunner]) -> Iterator[None]:
    with LargeRequestServer(socket_path, runners) as server:
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class _LargeRequestHandler(BaseHTTPRequestHandler):
    server: LargeRequestServer

    def do_POST(self) -> None:
        with suppress(ConnectionError):  # the front end has died, which the server notices
            try:
                self._send(200, self._answer())
            except BadRequest as error:
                self._send(400, InferReply(json.dumps({"error": str(error)}).encode(), binary_data=[]))
        release_free_memory()

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _answer(self) -> InferReply:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        model = self.path.split("/")[3]
        if model not in self.server.runners:
            raise BadRequest(f"Request for unknown model: {model!r} is not found")
        runner = self.server.runners[model]
        json_size = self.headers.get(_JSON_SIZE_HEADER, "0")
        if not json_size.isdecimal():
            raise BadRequest(f"{_JSON_SIZE_HEADER} is not a number")
        request = parse_request(runner.endpoint, body, int(json_size) or len(body))
        del body  # the request may wait for long, and holds copies
        return encode_reply(runner.endpoint, request, runner.answer_large_request(request.inputs))

    def _send(self, status: int, reply: InferReply) -> None:
        parts = [reply.header, *reply.binary_data]
        self.send_response(status)
        self.send_header("Content-Length", str(sum(map(len, parts))))
        self.send_header("Content-Type", "application/octet-stream" if reply.binary_data else "application/json")
        if reply.binary_data:
            self.send_header(_JSON_SIZE_HEADER, str(len(reply.header)))
        self.end_headers()
        for part in parts:
            self.wfile.write(part)
