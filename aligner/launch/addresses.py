"""How processes on other nodes find this one: through a file in a shared folder."""

import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from aligner.errors import UserError
from aligner.files import write_json
from aligner.signals import AwakeClock

HOST_VARIABLE = "ALIGNER_HOST"  # an address, or the name of a network interface
LAUNCH_VARIABLE = "ALIGNER_LAUNCH"  # tells the files of this launch from those that an earlier one left


class Address(NamedTuple):
    host: str
    port: int

    def and_next(self, count: int) -> list["Address"]:
        """This address and those of the following ports, `count` in all."""
        return [Address(self.host, self.port + i) for i in range(count)]


def address_file(folder: Path, node: int = 0) -> Path:
    """In a server's folder. A server with replicas has one for each of its nodes."""
    return folder / (f"address_{node}.json" if node else "address.json")


def node_address() -> str:
    """The address at which the job's other nodes can reach this one."""
    if host := os.environ.get(HOST_VARIABLE):
        interface = psutil.net_if_addrs().get(host, [])
        return next((entry.address for entry in interface if entry.family == socket.AF_INET), host)
    with suppress(KeyError, OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["SLURM_LAUNCH_NODE_IPADDR"], 9))  # this picks a route, and sends nothing
        return probe.getsockname()[0]
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        raise UserError(f"This node's name has no address. Set {HOST_VARIABLE} to one.") from None


def interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None


def publish_address(path: Path, host: str, port: int, launch_id: str | None, urls: list[str] | None = None) -> None:
    address = {"host": host, "port": port, "launch": launch_id, "node": socket.gethostname()}
    write_json(path, address | {"urls": urls} if urls else address)


def last_port(path: Path) -> int | None:
    """The port that an earlier start wrote to `path`."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        port = json.loads(path.read_text())["port"]
        return port if port in range(1024, 32768) else None
    return None


def wait_for_address(path: Path, launch_id: str, seconds: float, publisher: str) -> Address:
    """The address that `publisher` writes to `path` in this launch. A file from an earlier launch is ignored."""
    clock = AwakeClock(max_gap=5)
    while clock.seconds() < seconds:
        with suppress(OSError, ValueError, KeyError, TypeError):
            os.listdir(path.parent)  # otherwise NFS would remember for a minute that the file is missing
            published = json.loads(path.read_text())
            if published["launch"] == launch_id:
                _check_reachable(published["host"], published["node"], publisher)
                return Address(published["host"], published["port"])
        time.sleep(0.1)
    raise UserError(
        f"{publisher} wrote no {path} within {seconds:g} s. Check its output, and that the nodes share that folder."
    )


def _check_reachable(host: str, node: str, publisher: str) -> None:
    if host.startswith("127.") and node != socket.gethostname():
        raise UserError(
            f"{publisher} is on {node} at {host}, which no other node can reach. Set {HOST_VARIABLE} to the nodes' "
            "network interface, such as eth0."
        )
