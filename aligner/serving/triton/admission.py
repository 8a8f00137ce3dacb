"""Decides from a request's first line and headers whether its body may be read."""

import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from aligner.serving.access import TOKEN_HEADER

# A position of critic_train takes 20 bytes. One of a scoring request takes 8, and a byte in each of its text inputs.
_BYTES_PER_TOKEN = 20
_SPARE_BYTES = 16 * 2**20  # for the JSON at a body's start, and the rows' lengths and options

_MODEL = r"/v2/models/(?!stats$)[\w.-]+(/versions/\d+)?"
_PUBLIC_PATH = re.compile(rf"/v2|/v2/health/(live|ready)|{_MODEL}(/ready|/config)?", re.ASCII)
_INFERENCE_PATH = re.compile(rf"{_MODEL}/(infer|generate|generate_stream)", re.ASCII)


class HttpRefusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class FrontEndSettings:
    host: str
    port: int
    token: str = field(repr=False)
    inference_needs_token: bool  # the rest of Triton's interface, such as unloading a model, always needs it
    max_request_tokens: int
    overlaps_requests: bool = False  # if so, a request does not wait for the batch that Triton is running

    def check_access(self, method: str, path: str, headers: Mapping[str, str], has_body: bool) -> None:
        """Only the paths that are listed are open, so no other spelling of a path gets around the token."""
        if method == "GET" and not has_body and _PUBLIC_PATH.fullmatch(path):
            return
        if not self.inference_needs_token and _INFERENCE_PATH.fullmatch(path):
            return
        given = headers.get(TOKEN_HEADER, "")
        if not (given.isascii() and hmac.compare_digest(given, self.token)):
            raise HttpRefusal(403, f"This API is restricted, expecting header '{TOKEN_HEADER}'")  # Triton's words

    def check_size(self, body_bytes: int) -> None:
        limit = _BYTES_PER_TOKEN * self.max_request_tokens + _SPARE_BYTES
        if body_bytes > limit:
            raise HttpRefusal(
                413,
                f"the request has more than the {limit} bytes that max_request_tokens={self.max_request_tokens} "
                "allows. Split it",
            )
