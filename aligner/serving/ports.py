"""Claims a server's port before any costly work. If the port were busy, PyTriton would talk to whoever holds it."""

import errno
import ipaddress
import logging
import random
import socket
import time

from aligner.errors import UserError

log = logging.getLogger(__name__)
_GRACE_SECONDS = 2.0  # a server that was just killed needs a moment to release its port


def claim_port(host: str, port: int, section: str) -> socket.socket:
    """Check that Triton can bind here. Other aligner servers keep off the port while the returned socket is open."""
    deadline = time.monotonic() + _GRACE_SECONDS
    while True:
        try:
            return _claim(host, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise UserError(
                    f"{section}.host={host}, {section}.port={port}: cannot bind there ({error.strerror}). "
                    "Give an address of this machine, and a port above 1023."
                ) from None
            if time.monotonic() > deadline:
                raise UserError(
                    f"{section}.port={port} is in use on {host}. Stop what is using it, or choose another port."
                ) from None
            time.sleep(0.1)


def check_access(host: str, section: str, token: str | None, needs_token: bool) -> None:
    """Warn of a server that anyone could use. With `needs_token`, refuse it."""
    if token is not None:
        return
    try:
        _, address = _resolve(host, port=0)
    except OSError:
        return  # claiming the port says what is wrong with the host
    if not ipaddress.ip_address(address[0]).is_loopback:
        if needs_token:
            raise UserError(
                f"{section}.host={host} would let anyone who can reach it replace the model's weights. Set "
                "ALIGNER_TOKEN, here and for the actor: export ALIGNER_TOKEN=$(openssl rand -hex 24)"
            )
        log.warning("%s.host=%s lets anyone who can reach it use this server. Set ALIGNER_TOKEN.", section, host)


def free_port(host: str, taken: set[int], count: int = 1, preferred: int | None = None) -> int:
    """The first of `count` in a row. They are below the ports of outgoing connections, which could take one."""
    for port in filter(None, [preferred, *random.SystemRandom().sample(range(20000, 32000), 200)]):
        ports = range(port, port + count)
        if not taken.isdisjoint(ports):
            continue
        try:
            for each in ports:
                _claim(host, each).close()
            return port
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                return port  # the server will say what is wrong with its host
    raise UserError(f"Found no free port on {host}. Give the servers' ports.")


def http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def local_address(host: str) -> str:
    """Where this machine reaches a server that is bound to `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def _claim(host: str, port: int) -> socket.socket:
    """The port itself must stay free for Triton, so the claim is an abstract Unix socket that is named after it."""
    family, address = _resolve(host, port)
    socket.create_server(address, family=family).close()
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0aligner-{address[0]}-{port}")
    except OSError:
        claim.close()
        raise
    return claim


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple]:
    """The address family and the socket address. IPv4 is preferred, since its family has the lower number."""
    candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(candidates, key=lambda candidate: candidate[0])
    return family, address
