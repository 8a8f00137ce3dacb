"""Runs inside vLLM, whose environment does not have aligner. So it imports only the standard library.

Its folder goes on vLLM's PYTHONPATH, and must hold only such code. aligner/generation/vllm/replica.py calls its routes.
"""

import hmac
import json
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
_ACTOR_SILENCE_SECONDS = 10.0  # after which another actor may attach
_STATE_ROUTE = "/aligner/state"
_NCCL_ROUTES = ("/init_weight_transfer_engine", "/start_weight_update", "/update_weights", "/finish_weight_update")
_RELOAD_METHODS = (b'"reload_weights"', b'"aligner_reload_weights"')  # as a request to /collective_rpc names them
_QUIET_ROUTES = (_STATE_ROUTE, "/is_sleeping", "/version", "/health", "/metrics")  # these do not delay a shutdown


class Guard:
    """ASGI middleware. It checks the token on every route, which vLLM's --api-key does not, and adds /aligner/."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app
        token = os.environ.get("ALIGNER_TOKEN")
        self._authorization = f"Bearer {token}".encode() if token else None
        self._description = json.loads(os.environ["ALIGNER_GENERATOR_DESCRIPTION"])
        self._actor: bytes | None = None
        self._actor_seen_at = 0.0
        self._requests_under_way = 0
        self._last_request_at = 0.0
        self._base_replaced = False
        self._reload_failed = False
        self._nccl_is_open = False  # from the first call of an NCCL transfer to the end of its last

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        headers = dict(scope["headers"])
        if not self._is_allowed(headers):
            return await _reply(send, 401, {"error": "This server needs the header Authorization: Bearer TOKEN."})
        actor = headers.get(b"aligner-actor")
        if actor and actor == self._actor:
            self._actor_seen_at = time.monotonic()
        path = scope["path"]
        if self._reload_failed and path != _STATE_ROUTE:
            return await _reply(send, 503, {"error": "A reload of the weights failed, so vLLM must restart."})
        if path.startswith("/aligner/"):
            return await _reply(send, *self._answer(path, actor, await _read_body(receive)))
        if path in _QUIET_ROUTES:
            return await self._app(scope, receive, send)
        self._requests_under_way += 1
        try:
            await self._pass_on(scope, receive, send)
        finally:
            self._requests_under_way -= 1
            self._last_request_at = time.monotonic()

    def _is_allowed(self, headers: dict[bytes, bytes]) -> bool:
        if self._authorization is None:
            return b"origin" not in headers  # a web page in a browser on this machine can reach loopback too
        return hmac.compare_digest(headers.get(b"authorization", b""), self._authorization)

    def _answer(self, path: str, actor: bytes | None, body: bytes) -> tuple[int, Message]:
        if path == _STATE_ROUTE:
            return 200, self._state()
        if path == "/aligner/attach" and actor:
            is_taken = time.monotonic() - self._actor_seen_at < _ACTOR_SILENCE_SECONDS
            if self._actor and self._actor != actor and is_taken:
                return 200, {"other_actor": unquote(self._actor)}
            self._actor = actor
            self._reload_failed |= self._nccl_is_open  # vLLM would wait for the rest of that transfer for ever
            self._actor_seen_at = time.monotonic()
            return 200, self._state()
        if path == "/aligner/detach":
            if actor == self._actor:
                self._actor = None
            return 200, {}
        if path == "/aligner/folder":
            with suppress(ValueError, KeyError, TypeError):
                return 200, {"exists": _is_folder(json.loads(body)["path"])}
        return 400, {"error": "No such route, or the request does not fit it."}

    def _state(self) -> Message:
        return {
            "description": self._description,
            "base_replaced": self._base_replaced,
            "reload_failed": self._reload_failed,
            "idle_seconds": 0 if self._requests_under_way else time.monotonic() - self._last_request_at,
        }

    async def _pass_on(self, scope: Message, receive: Receive, send: Send) -> None:
        """After a failed reload, vLLM reports good health until the next request kills it. So the failure is noted."""
        is_reload = scope["path"] in _NCCL_ROUTES
        self._nccl_is_open |= is_reload
        if not is_reload and scope["path"] != "/collective_rpc":
            return await self._app(scope, receive, send)
        status = 500  # unless a reply says otherwise

        async def watch_request() -> Message:
            nonlocal is_reload
            message = await receive()
            is_reload = is_reload or any(method in message.get("body", b"") for method in _RELOAD_METHODS)
            self._base_replaced |= is_reload
            return message

        async def watch_reply(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, watch_request, watch_reply)
        finally:
            self._reload_failed |= is_reload and status >= 500
            self._nccl_is_open &= scope["path"] != _NCCL_ROUTES[-1]


class WorkerExtension:
    """vLLM adds these methods to its workers, where /collective_rpc calls them."""

    def aligner_reload_weights(self: Any, weights_path: str) -> None:
        """vLLM's CPU kernels need packed weights, and its own reload packs neither the experts nor a tied LM head.

        The experts would then compute nonsense, and the head would keep the weights that it started with.
        """
        layers = self.get_model().modules() if self.device.type == "cpu" else ()
        packed = [layer for layer in layers if getattr(layer, "quant_method", None)]
        for layer in packed:
            if getattr(layer.quant_method, "moe_kernel", None):
                layer.quant_method.moe_kernel = None  # so that the reload builds it again, as the first load did
        self.reload_weights(weights_path=weights_path)
        for layer in _sharing_an_earlier_weight(packed):
            layer.quant_method.process_weights_after_loading(layer)

    def aligner_set_temperature(self: Any, value: float) -> None:
        """Divide the model's logits by the temperature, so that vLLM's raw log-probs are those of the tempered policy.

        Its own temperature is not in the raw log-probs, and its processed ones also hold top-k, top-p and min_tokens.
        """
        model = self.get_model()
        vars(model).pop("compute_logits", None)
        untempered = model.compute_logits

        def compute_logits(*args: Any, **kwargs: Any) -> Any:
            logits = untempered(*args, **kwargs)
            return None if logits is None else logits.float() / value  # None on most tensor-parallel ranks

        if value != 1:
            model.compute_logits = compute_logits


def _sharing_an_earlier_weight(layers: list[Any]) -> list[Any]:
    owners: dict[int, Any] = {}
    weighted = [layer for layer in layers if hasattr(layer, "weight")]
    return [layer for layer in weighted if owners.setdefault(id(layer.weight), layer) is not layer]


def _is_folder(path: str) -> bool:
    with suppress(OSError):
        os.listdir(os.path.dirname(path))  # otherwise NFS would remember for a minute that it is missing
    return os.path.isdir(path)


async def _read_body(receive: Receive) -> bytes:
    body = b""
    while True:
        message = await receive()
        body += message.get("body", b"")
        if not message.get("more_body"):
            return body


async def _reply(send: Send, status: int, content: Message) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", b"application/json")]})
    await send({"type": "http.response.body", "body": json.dumps(content).encode()})
