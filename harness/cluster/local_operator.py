"""The operator as a process of this machine, and a relay that can make its watches go silent."""

import contextlib
import json
import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
from typing import NamedTuple

from harness.cluster.kube import run
from harness.cluster.release import IMAGE
from kvpool_cli.local.ports import Ports


class LocalOperator(NamedTuple):
    pid: int
    url: str
    certificate: bytes


@contextlib.contextmanager
def local_operator(folder, *, server=None, watch_seconds=None):
    """It uses KUBECONFIG, unless `server` is the address of an API server that asks for no credentials."""
    env = dict(os.environ)
    env.pop("KUBERNETES_SERVICE_HOST", None)
    if server:
        kubeconfig = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": server}}],
            "users": [{"name": "test", "user": {"token": "unused"}}],
        }
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        env["KUBECONFIG"] = str(folder / "kubeconfig")
    run(
        *("openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=kvpool"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", f"{folder}/tls.key", "-out", f"{folder}/tls.crt"),
    )
    with contextlib.closing(Ports()) as ports:
        address, admin = (f"127.0.0.1:{ports.take()}" for _ in range(2))
    hurry = f"from kvpool_operator import app; app.WATCH_SECONDS = {watch_seconds}; " if watch_seconds else ""
    program = f"{hurry}from kvpool_cli.main import main; main()"
    flags = f"--image={IMAGE}", f"--listen={address}", f"--admin={admin}", f"--tls-dir={folder}"
    with subprocess.Popen([sys.executable, "-c", program, "operator", *flags], env=env) as process:
        try:
            yield LocalOperator(process.pid, f"https://{address}", (folder / "tls.crt").read_bytes())
        finally:
            process.terminate()  # so that it hands its Lease back
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Connection)
        self.upstream, self.connections = upstream, set()
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def silence(self, plural):
        """Drop all that the open watches of `plural` are sent from now on, their end included."""
        watches = [each for each in list(self.connections) if f"/{plural}?watch=true".encode() in each.last_request]
        for watch in watches:
            watch.silent = True
        return watches


class Connection(socketserver.BaseRequestHandler):
    last_request, silent = b"", False

    def handle(self):
        self.server.connections.add(self)
        with contextlib.suppress(OSError), socket.create_connection(self.server.upstream) as upstream:
            while True:
                [source, *_], _, _ = select.select([self.request] if self.silent else [self.request, upstream], [], [])
                if source is upstream and self.silent:
                    continue
                if not (data := source.recv(1 << 16)):
                    break
                if source is self.request:
                    self.last_request = data
                (upstream if source is self.request else self.request).sendall(data)
        self.server.connections.discard(self)


@contextlib.contextmanager
def silencing_relay(url):
    with Relay((url.host, url.port)) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
