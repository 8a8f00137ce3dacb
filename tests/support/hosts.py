"""Separate hosts on one machine, made of namespaces. Nothing outside them can be reached from them."""

import os
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.processes import ROOT, Child, wait_until

SWITCH = "ip link add switch type bridge && ip link set switch up"


class Hosts(ExitStack):
    """Each has its own address, host name, /tmp and /dev/shm. Of what is in /tmp, they share only `shared`."""

    def __init__(self, names, folder, shared, copied):
        """Each host gets a copy of its own of the folder `copied`."""
        super().__init__()
        probe = f"unshare -rn sh -c '{SWITCH} && ip link add one type veth peer name two'"
        if subprocess.run(probe, shell=True, capture_output=True).returncode:
            pytest.skip("needs iproute2, and network namespaces under `unshare -rn`")
        self.addresses = {name: f"10.9.0.{i}" for i, name in enumerate(names, start=1)}
        self._folder = folder
        self._shared = shared
        self._copied = copied
        lines = [f"{address} {name}\n" for name, address in self.addresses.items()]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        command = ["unshare", "-rn", "sh", "-c", f"{SWITCH} && echo ready && exec sleep 3600"]
        switch = self.enter_context(Child(command, folder / "switch.log"))
        wait_until(lambda: "ready" in switch.output)
        self._at_switch = ["nsenter", f"--target={switch.process.pid}", "--user", "--net", "--preserve-credentials"]

    def start(self, name, command, env):
        tmp = self._folder / f"{name}_tmp"
        tmp.mkdir()
        steps = [
            f"hostname {name}",
            shlex.join(["mount", "--bind", str(self._folder / "hosts"), "/etc/hosts"]),
            "mount -t tmpfs none /dev/shm",
            shlex.join(["mount", "-t", "tmpfs", "none", str(tmp)]),
            *_into(tmp, self._copied, "cp -rT"),
            *(step for kept in (self._shared, ROOT, sys.prefix) for step in _into(tmp, kept, "mount --bind")),
            shlex.join(["mount", "--rbind", str(tmp), "/tmp"]),
            "echo waiting for a link",
            f"until ip address add {self.addresses[name]}/24 dev eth0 2>/dev/null; do sleep 0.05; done",
            "ip link set lo up",
            "ip link set eth0 up",
            'exec "$@"',
        ]
        isolated = [*self._at_switch, "unshare", "--net", "--mount", "--uts", "--ipc", "sh", "-ec", "\n".join(steps)]
        child = self.enter_context(Child([*isolated, "sh", *command], self._folder / f"{name}.log", env, ROOT))
        wait_until(lambda: "waiting for a link" in child.output or child.process.poll() is not None)
        assert child.process.poll() is None, child.output
        self._ip(f"link add {name} type veth peer name eth0 netns {child.process.pid}")
        self._ip(f"link set {name} master switch up")
        return child

    @contextmanager
    def cut_off(self, name):
        """Packets to and from this host vanish, as when a switch fails."""
        self._ip(f"link set {name} nomaster")
        yield
        self._ip(f"link set {name} master switch")

    def _ip(self, arguments):
        subprocess.run([*self._at_switch, "ip", *arguments.split()], check=True)


def _into(tmp, path, command):
    """The steps that put `path` into the folder that will become /tmp, if it is under /tmp."""
    if not Path(path).is_relative_to("/tmp"):
        return []
    paths = [os.fspath(path), os.fspath(tmp / Path(path).relative_to("/tmp"))]
    return [shlex.join(["mkdir", "-p", paths[1]]), shlex.join([*command.split(), *paths])]
