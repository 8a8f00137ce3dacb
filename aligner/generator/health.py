"""Asks one vLLM server how it is, and notices when it has frozen."""

import json
import threading
import time
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from typing import Any

import psutil

from aligner.generation.vllm.description import STATE_ROUTE
from aligner.signals import AwakeClock

_BUSY_SHARE = 0.05  # of a core. Answering our questions takes less than that


class VllmHealth:
    """An idle vLLM uses no CPU time, so its sign of life is an answer from its engine, or else hard work."""

    def __init__(self, url: str, token: str | None, root: psutil.Process, stall_seconds: float) -> None:
        self.version: str | None = None  # None until it first answers
        self.state: dict[str, Any] = {}  # from the plugin
        self._url = url
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._root = root
        self._stall_seconds = stall_seconds
        self._clock = AwakeClock(max_gap=stall_seconds / 4)
        self._answered = threading.Event()
        self._alive_at = 0.0
        self._cpu_seconds_then = 0.0
        self._none_stopped_at = 0.0
        threading.Thread(target=self._keep_asking, daemon=True).start()

    def is_still_starting_after(self, seconds: float) -> bool:
        return self.version is None and self._clock.seconds() >= seconds

    def is_frozen(self) -> bool:
        """Call this several times within `stall_seconds`."""
        now = self._clock.seconds()
        cpu_seconds, any_stopped = self._look_at_processes()
        works_hard = cpu_seconds - self._cpu_seconds_then > _BUSY_SHARE * self._stall_seconds
        # While it starts, it may wait for a slow disk. Its other ranks may work hard at waiting for a stopped one.
        if self._answered.is_set() or works_hard or self.version is None:
            self._answered.clear()
            self._alive_at = now
            self._cpu_seconds_then = cpu_seconds
        if not any_stopped:
            self._none_stopped_at = now
        return now - min(self._alive_at, self._none_stopped_at) >= self._stall_seconds

    def _look_at_processes(self) -> tuple[float, bool]:
        cpu_seconds = 0.0
        any_stopped = False
        with suppress(psutil.Error):
            for process in self._root.children(recursive=True):
                with suppress(psutil.Error):
                    cpu_seconds += sum(process.cpu_times()[:2])
                    any_stopped |= process.status() == psutil.STATUS_STOPPED
        return cpu_seconds, any_stopped

    def _keep_asking(self) -> None:
        while self._root.is_running():
            with suppress(OSError, HTTPException, ValueError):
                version = self.version or self._get("/version")["version"]
                self.state = self._get(STATE_ROUTE)
                self.version = version
                self._get("/is_sleeping")  # the engine's own process answers this
                self._answered.set()
            time.sleep(min(0.5, self._stall_seconds / 10))

    def _get(self, route: str) -> Any:
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        request = urllib.request.Request(self._url + route, headers=self._headers)
        with without_proxy.open(request, timeout=self._stall_seconds) as reply:
            return json.load(reply)
