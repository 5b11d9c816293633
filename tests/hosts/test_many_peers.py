"""One sidecar fetches from more peers than UCX's setting for endpoints allows by default, and stays connected to all.

So many sidecars would not fit on a test's machine. Each peer here is a member of the directory with a gRPC server, and
an instance of NIXL in one process that they all share.
"""

import pickle
import subprocess
import sys
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np

from harness.support import eventually, metric
from kvpool_common.api.proto.peer_pb2 import LeaseAnswer
from kvpool_common.descriptors import raise_descriptor_limit
from kvpool_sidecar.transport.agent_environment import agent_environment
from tests.live import peer_calls
from tests.live.faults.parts import SIZE, Engine, agent_of, content, keys_of

PEERS = 300
KEYS = keys_of("one at each peer", PEERS)


def test_a_sidecar_fetches_from_300_peers(fleet, monkeypatch):
    raise_descriptor_limit()
    monkeypatch.setattr(peer_calls, "release", lambda source, lease: True)
    metaserver, sidecar = fleet.metaserver(), fleet.sidecar("--open-nixl", size=SIZE)
    fleet.wait_ready()
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, "-m", "tests.hosts.test_many_peers"]
        sources = stack.enter_context(subprocess.Popen(command, env=agent_environment("127.0.0.1"), **pipes))
        stack.callback(sources.kill)
        engine = stack.enter_context(closing(Engine(sidecar.socket)))

        for keys, lease in zip(np.split(KEYS, PEERS), pickle.load(sources.stdout), strict=True):
            peer = stack.enter_context(peer_calls.relayed(metaserver, None, LeaseAnswer(**lease), keys, group="open"))
            eventually(lambda peer=peer, keys=keys: peer.heartbeat() and engine.load(keys))

        assert metric(sidecar, "kvpool_failed_fetches_total") == 0
        assert len({each.raddr for each in agent_of(sidecar).net_connections("tcp")}) > 256


if __name__ == "__main__":
    from kvpool_sidecar.transport.agent import _new_instance

    pool = SimpleNamespace(memory=content(KEYS).ravel())
    instances = [_new_instance(str(number), pool, progress_thread=True) for number in range(PEERS)]
    leases = [
        {"slots": np.intp(number).tobytes(), "agent": str(number), "agent_metadata": instance.getLocalMD()}
        | {"slot_zero": pool.memory.ctypes.data}
        for number, instance in enumerate(instances)
    ]
    pickle.dump(leases, sys.stdout.buffer)
    sys.stdout.flush()
    sys.stdin.read()
