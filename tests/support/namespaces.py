"""Hosts in network namespaces, joined by a bridge, with real delay and links that can be cut.

No namespace has a route to anything else. Each lasts only while a process is in it, and the
processes that hold them end with ours, however that ends. It needs root, iproute2, nftables,
vde-switch and vde-wirefilter.
"""

import ctypes
import os
import shlex
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.up import wait_until

_CLONE_NEWNET = 0x40000000
_RULES = """
add table bridge cuts
add set bridge cuts pairs { type ipv4_addr . ipv4_addr; }
add chain bridge cuts forward { type filter hook forward priority 0; }
add rule bridge cuts forward ip saddr . ip daddr @pairs drop
"""


def _namespace_of(pid):
    return os.readlink(f"/proc/{pid}/ns/net")


def _join(descriptor):
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns")


class Host:
    def __init__(self, address):
        self.address = address
        self._started = [subprocess.Popen(["unshare", "-n", "cat"], stdin=subprocess.PIPE)]
        self.pid = self._started[0].pid
        wait_until(lambda: _namespace_of(self.pid) != _namespace_of("thread-self"))
        self._namespace = _namespace_of(self.pid)
        # Put before a command, this runs it on the host, under the same process id.
        self.prefix = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        self.run("ip link set lo up")

    def run(self, command, **options):
        """Returns the output of a command that must succeed."""
        words = shlex.split(command) if isinstance(command, str) else command
        return subprocess.check_output([*self.prefix, *words], text=True, **options)

    def popen(self, command, **options):
        self._started.append(subprocess.Popen([*self.prefix, *command], **options))
        return self._started[-1]

    @contextmanager
    def entered(self):
        """Sockets, threads and processes that this thread makes meanwhile are the host's."""
        with open("/proc/thread-self/ns/net") as home, open(f"/proc/{self.pid}/ns/net") as there:
            _join(there.fileno())
            try:
                yield self
            finally:
                _join(home.fileno())

    def processes(self):
        """All that run on the host, but for this process and the one that holds the namespace."""
        found = []
        for pid in set(psutil.pids()) - {os.getpid(), self.pid}:
            with suppress(OSError, psutil.NoSuchProcess):
                if _namespace_of(pid) == self._namespace:
                    found.append(psutil.Process(pid))
        return found

    def crash(self):
        """Kills every process on the host, which can then be used again."""
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def close(self):
        self.crash()
        for process in self._started:
            with process:
                process.kill()


class Network:
    def __init__(self, stack):
        self._stack = stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.hosts = []
        self._switch = self._new_host(None)
        self._link("add net type bridge", "set net up")
        self._switch.run("nft -f -", input=_RULES)

    def host(self, delay_ms=0):
        """The delay is one way, so the round trip of two hosts is twice the sum of theirs."""
        number = len(self.hosts) + 1
        host, port = self._new_host(f"10.77.0.{number}"), f"port{number}"
        self.hosts.append(host)
        self._link(f"add {port} type veth peer name eth0 netns {host.pid}", f"set {port} up")
        host.run("ip -b -", input=f"addr add {host.address}/24 dev eth0\nlink set eth0 up")
        self._link(f"set {self._delayed(port, delay_ms) if delay_ms else port} master net")
        return host

    def cut(self, host, *others):
        """Drops every packet between `host` and the others, or without them, everyone."""
        others = others or [other for other in self.hosts if other is not host]
        pairs = [f"{a.address} . {b.address}" for o in others for a, b in ((host, o), (o, host))]
        self._switch.run(["nft", f"add element bridge cuts pairs {{ {', '.join(pairs)} }}"])

    def heal(self):
        """Undoes every cut."""
        self._switch.run("nft flush set bridge cuts pairs")

    def _new_host(self, address):
        host = Host(address)
        self._stack.callback(host.close)
        return host

    def _link(self, *commands):
        self._switch.run("ip -b -", input="".join(f"link {command}\n" for command in commands))

    def _delayed(self, port, delay_ms):
        """Returns the far end of a delay line. Not every kernel has netem."""
        near, far, bridge, sockets = f"{port}a", f"{port}b", f"{port}br", self._folder / port
        for tap in (near, far):
            self._switch.run(f"ip tuntap add {tap} mode tap")
        self._link(
            f"add {bridge} type bridge",
            *(f"set {device} master {bridge}" for device in (port, near)),
            *(f"set {device} up" for device in (bridge, near, far)),
        )
        # Both end when their input does.
        tied = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
        self._switch.popen(["vde_switch", "--hub", "--tap", near, "--sock", sockets], **tied)
        wait_until((sockets / "ctl").exists)
        self._switch.popen(
            ["wirefilter", "-v", f"{sockets}:tap://{far}", "-d", str(delay_ms)], **tied
        )
        wait_until(lambda: "LOWER_UP" in self._switch.run(f"ip link show {far}"))
        return far


@contextmanager
def network():
    if os.geteuid():
        pytest.skip("network namespaces need root")
    with ExitStack() as stack:
        yield Network(stack)
