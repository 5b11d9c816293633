"""Hosts on one bridge, each a network namespace. They have no names, so they vanish with the run however it ends."""

import ctypes
import os
import subprocess
import uuid
from contextlib import contextmanager

# Slow enough that a fault often finds a READ under way, at no cost in CPU.
USUAL_RATE = "100mbit"
FILTERS = ("cut", "cut_grpc", "cut_nixl", "loss")

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _this_namespace():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _run(*command, script=None):
    subprocess.run(command, input=script, text=True, check=True)


class Network:
    """Moves this thread, and all that it starts, off the machine's own network. Raises PermissionError without root."""

    def __init__(self):
        _checked(_libc.unshare(_CLONE_NEWNET))
        self._hub, self._hosts, self.token = _this_namespace(), 0, uuid.uuid4().hex
        script = "link set lo up\nlink add hub type bridge\naddr add 10.77.0.254/24 dev hub\nlink set hub up\n"
        _run("ip", "-batch", "-", script=script)

    def add_host(self):
        self._hosts += 1
        return Host(self._hub, self._hosts)

    def start(self, daemon, rate):
        """Start a daemon on a host of its own, which sends at `rate`. Start the metaserver before making sidecars."""
        (token := daemon.folder / "token").write_text(self.token)
        host = daemon.host = self.add_host()
        host.limit(rate)
        daemon.flags += ["--token-file", str(token)]
        daemon.listen, daemon.admin = f"{host.ip}:7471", f"{host.ip}:7470"
        with host.entered():
            daemon.start()
        return host


class Host:
    def __init__(self, hub, number):
        self.ip, self._hub = f"10.77.0.{number}", hub
        _checked(_libc.unshare(_CLONE_NEWNET))
        self._namespace = _this_namespace()
        with self.entered():
            script = (
                f"link add eth0 type veth peer name port{number} netns /proc/{os.getpid()}/fd/{hub}\n"
                f"addr add {self.ip}/24 dev eth0\nlink set eth0 up\nlink set lo up\n"
            )
            _run("ip", "-batch", "-", script=script)
            chains = "\n".join(f"chain {name} {{ type filter hook input priority 0; }}" for name in FILTERS)
            _run("nft", "-f", "-", script=f"table inet chaos {{\n{chains}\n}}\n")
            # A new NIXL agent then takes over its predecessor's port, and receives the READs that were meant for that.
            with open("/proc/sys/net/ipv4/tcp_max_tw_buckets", "w") as setting:
                setting.write("0")
        _run("ip", "link", "set", f"port{number}", "master", "hub", "up")
        self.limit(USUAL_RATE)

    @contextmanager
    def entered(self):
        _checked(_libc.setns(self._namespace, _CLONE_NEWNET))
        try:
            yield
        finally:
            _checked(_libc.setns(self._hub, _CLONE_NEWNET))

    def limit(self, rate):
        with self.entered():
            _run(*f"tc qdisc replace dev eth0 root tbf rate {rate} burst 128k latency 50ms".split())

    def drop(self, name, *matches):
        """Silently drop the incoming packets that match, in place of those that the filter `name` dropped before."""
        rules = "".join(f"add rule inet chaos {name} iif eth0 {match} drop\n" for match in matches)
        with self.entered():
            _run("nft", "-f", "-", script=f"flush chain inet chaos {name}\n{rules}")
