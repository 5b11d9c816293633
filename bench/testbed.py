"""Start the contenders of one row on loopback, each set up for speed, and end them all afterwards."""

import functools
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from bench.contender import ContenderFailed, ContenderProcess
from bench.results import OURS
from bench.scale import Scale
from kvpool.protocol.layout import size_for
from kvpool_cli.local.fleet import Fleet
from kvpool_cli.local.processes import DaemonProcess, SidecarProcess
from kvpool_sidecar.transport.ports import connections

T = TypeVar("T")

ROOT = Path(__file__).parents[1]
PEERS_BIN = ROOT / ".venv-peers/bin"
MOONCAKE, LMCACHE = "Mooncake", "LMCache"
PEERS = [MOONCAKE, LMCACHE]
MEMCPY, SOCKET = "memcpy", "socket + copy"
CONNECTOR = "kvpool's connector"

_PATIENCE_SECONDS = 180
_LMCACHE_MODE = "engine_driven"  # its own choice on a CPU
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # the peers are installed uncompiled
    "LMCACHE_TRACK_USAGE": "false",
    "DO_NOT_TRACK": "1",
    "LMCACHE_LOG_LEVEL": "WARNING",
    "MC_STORE_MEMCPY": "1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": str(2 << 20),
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",  # room for a whole call
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_STORE_CLIENT_METRIC": "0",
    "GLOG_minloglevel": "2",
}


class Nodes(NamedTuple):
    """The process that saves and the one that loads. In a local row they are the same."""

    source: ContenderProcess
    reader: ContenderProcess


def retry(attempt: Callable[[], T | None], what: str) -> T:
    """Return the first result of `attempt` that is not None."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (result := attempt()) is None:
        if time.monotonic() > deadline:
            raise ContenderFailed(f"{what} did not work within {_PATIENCE_SECONDS} s.")
        time.sleep(0.1)
    return result


class Testbed:
    """Contenders start side by side: call `wait_ready` before using one."""

    def __init__(self, scale: Scale, *, block_bytes: int, call_bytes: int, pool_bytes: int) -> None:
        self.fleet = Fleet()
        self.block_bytes, self.call_bytes, self.pool_bytes = block_bytes, call_bytes, pool_bytes
        self.absent = {} if scale.peers else dict.fromkeys(PEERS, "left out")
        self._processes: list[subprocess.Popen[bytes]] = []
        self._starting: list[ContenderProcess] = []
        self._log = self.fleet.folder / "contenders.log"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for process in reversed(self._processes):
            process.kill()
            process.wait()
        if isinstance(error, ContenderFailed):
            error.add_note(self._log.read_text(errors="replace")[-4000:])
        for segment in Path("/dev/shm").glob(f"*{self.fleet.folder.name}-*"):  # a killed LMCache leaves its pool
            segment.unlink()
        self.fleet.close()

    def wait_ready(self) -> None:
        while self._starting:
            self._starting.pop().end()

    def kvpool(self, *, remote: bool) -> Nodes:
        engines = [engine for _, engine in self.kvpool_nodes([self.pool_bytes] * (1 + remote))]
        return Nodes(engines[0], engines[-1])

    def kvpool_nodes(
        self,
        pools: list[int],
        start: Callable[[DaemonProcess], object] = DaemonProcess.start,
        *,
        flags: Sequence[str] = (),
    ) -> list[tuple[SidecarProcess, ContenderProcess]]:
        """Start a metaserver, and a sidecar with its engine for each size of pool."""
        start(self.fleet.metaserver(start=False))
        sizes = [size_for(each // self.block_bytes, self.block_bytes) for each in pools]
        sidecars = [self.fleet.sidecar(*flags, size=size, start=False) for size in sizes]
        for sidecar in sidecars:
            start(sidecar)
        self.fleet.wait_ready()
        return [(sidecar, self._contender(OURS, "ours:Kvpool", socket=sidecar.socket)) for sidecar in sidecars]

    def connector(self) -> Nodes:
        """On the sidecars that `kvpool` has started."""
        engines = [self._contender(CONNECTOR, "connector:Connector", socket=s.socket) for s in self.fleet.sidecars]
        return Nodes(engines[0], engines[-1])

    def limit(self, *, remote: bool) -> Nodes:
        if not remote:
            return Nodes(*[self._contender(MEMCPY, "limits:Memcpy", pool_bytes=self.pool_bytes)] * 2)
        options = {"pool_bytes": self.pool_bytes, "port": self.fleet.free_port(), "threads": connections()}
        return Nodes(*(self._contender(SOCKET, f"limits:Socket{end}", **options) for end in ("Source", "Reader")))

    def peers(self, *, remote: bool) -> dict[str, Nodes]:
        if remote:
            self.absent.setdefault(LMCACHE, "not compared")
        starters: dict[str, Callable[[], Nodes]] = {
            LMCACHE: self.lmcache,
            MOONCAKE: functools.partial(self.mooncake, remote=remote),
        }
        return {name: start() for name, start in starters.items() if name not in self.absent}

    def mooncake(self, *, remote: bool) -> Nodes:
        port = self.fleet.free_port()
        # The command in bin/ is a Python wrapper, which would hide the master's process.
        (program,) = PEERS_BIN.parent.glob("lib/*/site-packages/mooncake/mooncake_master")
        self.mooncake_master = self._spawn(
            program,
            *("--rpc_address=127.0.0.1", f"--rpc_port={port}", "--enable_metric_reporting=false"),
            *("--metrics_host=127.0.0.1", f"--metrics_port={self.fleet.free_port()}"),
            # It evicts in the background, and never a block that was read lately. So keep room for a whole call.
            *("--eviction_high_watermark_ratio=0.8", "--default_kv_lease_ttl=2000"),
        )
        self._wait_for(port, self.mooncake_master)
        sizes = [self.pool_bytes, 0][: 1 + remote]  # a reader needs no pool: it receives into the engine's memory
        master = f"127.0.0.1:{port}"
        processes = [
            self._contender(MOONCAKE, "mooncake_store:Mooncake", master=master, pool_bytes=size) for size in sizes
        ]
        return Nodes(processes[0], processes[-1])

    def lmcache(self, *, disk: tuple[Path, int] | None = None) -> Nodes:
        """`disk` is a folder and a size."""
        port, admin, mode = self.fleet.free_port(), self.fleet.free_port(), _LMCACHE_MODE
        self.lmcache_server = self._spawn(
            *(PEERS_BIN / "python", "-m", "lmcache.v1.multiprocess.http_server"),
            *("--host", "127.0.0.1", "--port", port, "--http-port", admin),
            *("--chunk-size", 16, "--disable-observability", "--supported-transfer-mode", mode),
            *("--l1-size-gb", self.pool_bytes / 2**30, "--no-l1-use-lazy"),
            *("--shm-name", f"{self.fleet.folder.name}-{port}"),
            # It evicts once a second, so it must free enough for a second's calls.
            *("--eviction-policy", "LRU", "--eviction-trigger-watermark", 0.7, "--eviction-ratio", 0.5),
            *(_lmcache_disk_flags(*disk) if disk else ()),
        )
        options = {"server": f"tcp://127.0.0.1:{port}", "mode": mode, "admin": f"127.0.0.1:{admin}" if disk else None}
        process = self._contender(LMCACHE, "lmcache_store:LMCache", **options)
        return Nodes(process, process)

    def _contender(self, name: str, store: str, **options: object) -> ContenderProcess:
        ours, theirs = Pipe()
        python = PEERS_BIN / "python" if name in PEERS else sys.executable
        with theirs:
            self._spawn(python, "-m", "bench.contender", theirs.fileno(), keep=theirs.fileno())
        options |= {"blocks": self.call_bytes // self.block_bytes, "block_bytes": self.block_bytes}
        self._starting.append(ContenderProcess(name, ours))
        self._starting[-1].begin(f"bench.stores.{store}", options, self.call_bytes)
        return self._starting[-1]

    def _spawn(self, *command: object, keep: int | None = None) -> subprocess.Popen[bytes]:
        with self._log.open("ab") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=ROOT,
                env=os.environ | _ENVIRONMENT,
                pass_fds=[keep] if keep else [],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._processes.append(process)
        return process

    def _wait_for(self, port: int, server: subprocess.Popen[bytes]) -> None:
        def listens() -> bool | None:
            if server.poll() is not None:
                raise ContenderFailed(f"{server.args!r} exited.")
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0 or None

        retry(listens, f"Connecting to {server.args!r}")


def _lmcache_disk_flags(folder: Path, size: int) -> list[str]:
    """Its C++ back end for a local disk. It keeps no block in memory once that is written, so loads read the disk."""
    eviction = {"eviction_policy": "LRU", "trigger_watermark": 1.0, "eviction_ratio": 0.2}
    adapter = {"type": "fs_native", "base_path": str(folder), "use_odirect": True, "max_capacity_gb": size / 2**30}
    return ["--l2-adapter", json.dumps(adapter | {"eviction": eviction}), "--l2-store-policy", "skip_l1"]
