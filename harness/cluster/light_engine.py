"""Stands in for vLLM where a test is about Kubernetes: the injected client behind a few HTTP routes.

It runs in kvpool's own image, and starts in a second. With ATTACH_LATER it attaches only at /start, as if its model
were still loading. With SLOW_TO_END it goes on serving after its SIGTERM, until /end.
"""

import fcntl
import hashlib
import json
import os
import signal
import socket
import struct
import sys
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import entry_points

import kvpool

BLOCK_BYTES = 64 << 10
SIOCADDRT, SIOCDELRT, REJECTING_HOST_ROUTE = 0x890B, 0x890C, 0x205


def connect():
    if "KVPOOL_SOCKET" not in os.environ or not kvpool.__file__.startswith("/kvpool/"):
        return None  # vLLM's image has no kvpool but the injected one
    if "PLUGIN_MEETS_VLLM" in os.environ:
        sys.modules["vllm"] = types.SimpleNamespace(__version__=os.environ["PLUGIN_MEETS_VLLM"])
        return entry_points(group="vllm.general_plugins")["kvpool"].load()()
    from kvpool import client

    parts = {"dtype": "bfloat16", "hashing": "sha256"} | json.loads(os.environ.get("PARTS", "{}"))
    identity = client.Identity
    client.Identity = lambda *fields: identity(*fields, parts=parts)  # the public client sends no parts
    fingerprint = json.dumps(parts) + os.environ.get("KVPOOL_SALT", "")
    return kvpool.connect(os.environ["KVPOOL_SOCKET"], fingerprint=fingerprint, block_bytes=BLOCK_BYTES)


def attach():
    global pool
    pool = connect()
    return True


def end():
    threading.Timer(0.2, os._exit, [0]).start()  # after the answer
    return True


def blocks(prompt, count):
    hashes = [hashlib.sha256(f"{prompt}/{number}".encode()).digest() for number in range(count)]
    return hashes, b"".join(each * (BLOCK_BYTES // len(each)) for each in hashes)


def save(prompt, count):
    return pool.save(*blocks(prompt, count))


def load(prompt, count):
    hashes, expected = blocks(prompt, count)
    out = bytearray(len(expected))
    loaded = pool.load(hashes, out)
    return loaded if out[: loaded * BLOCK_BYTES] == expected[: loaded * BLOCK_BYTES] else "wrong bytes"


def block(ip, blocked):
    """Cut this pod off from one other, as a NetworkPolicy would on a cluster that enforces them."""

    def address(text):
        return struct.pack("HH4s8x", socket.AF_INET, 0, socket.inet_aton(text))

    route = struct.pack("L16s16s16sH62x", 0, address(ip), b"", address("255.255.255.255"), REJECTING_HOST_ROUTE)
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCADDRT if blocked else SIOCDELRT, route)
    return True


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"/env": os.environ.copy, "/start": attach, "/end": end}.get(self.path, lambda: True)())

    def do_POST(self):
        arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer({"/save": save, "/load": load, "/block": block}[self.path](*arguments))

    def answer(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    if "SLOW_TO_END" not in os.environ:  # a container's first process ignores a signal that it has no handler for
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    if "ATTACH_LATER" not in os.environ:
        attach()
    ThreadingHTTPServer.address_family = socket.AF_INET6  # which takes IPv4 callers too
    ThreadingHTTPServer(("::", int(os.environ.get("PORT", 8000))), Routes).serve_forever()
