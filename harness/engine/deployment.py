"""Two prefill and two decode servers, each with its sidecar, behind the example's proxy."""

import subprocess
from contextlib import ExitStack

from harness.engine.nursery import REPOSITORY, RIG, answers, nixl
from harness.support import eventually
from kvpool.protocol.layout import size_for
from kvpool_cli.local.fleet import Fleet

DENSE_BLOCK_BYTES = 128 << 10
_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


class Deployment(ExitStack):
    """The engines get nothing but their NIXL configuration and the socket. Their own prefix caches are off."""

    def start(self, nursery, *, blocks_per_pod, **options):
        fleet = self.fleet = self.enter_context(Fleet())
        self.metaserver = fleet.metaserver()
        command, servers = [RIG, "exec", "python", REPOSITORY / "examples/prefill-decode/proxy.py"], []
        for role in ("prefill", "prefill", "decode", "decode"):
            sidecar = fleet.sidecar(size=size_for(blocks_per_pod, DENSE_BLOCK_BYTES))
            own = {"kv_transfer_config": nixl(_ROLES[role]), "enable_prefix_caching": False}
            servers.append(self.enter_context(nursery.server("dense", sidecar, **own | options)))
            command += [f"--{role}", f"http://127.0.0.1:{servers[-1].port}"]
        self.sidecars, self.prefill, self.decode = fleet.sidecars, fleet.sidecars[:2], fleet.sidecars[2:]
        self.port = fleet.free_port()
        proxy = self.enter_context(subprocess.Popen([*command, "--port", str(self.port)], stdout=subprocess.DEVNULL))
        self.callback(proxy.kill)
        for server in servers:
            server.wait_ready()
        eventually(lambda: answers(self.port))
        return self

    def begin(self, policy):
        """Empty the pools, and put them under `policy`."""
        self.metaserver.kill()
        self.metaserver.flags = ["--policy", policy]
        self.metaserver.start()
        self.fleet.wait_ready()
        eventually(lambda: all(s["policy"] == policy and s["engines"] for s in self.statuses()), seconds=60)
        self.empty()

    def empty(self):
        eventually(lambda: not self.total("leased"))
        for sidecar in self.sidecars:
            sidecar.post("/v1/reset")

    def statuses(self):
        return [sidecar.get("/v1/status") for sidecar in self.sidecars]

    def total(self, counter, sidecars=None):
        return sum(sidecar.get("/v1/stats")[counter] for sidecar in sidecars or self.sidecars)

    def resident(self, sidecars=None):
        """Return the retained and the reclaimable blocks."""
        classes = [sidecar.get("/v1/classes")["classes"] for sidecar in sidecars or self.sidecars]
        return tuple(sum(each[name]["blocks"] for each in classes) for name in ("retained", "reclaimable"))

    def listed(self):
        """Return how many distinct blocks the directory lists, once it agrees with the pools."""
        directory = self.metaserver.get("/v1/redundancy")
        return directory["blocks"] if directory["ownerRecords"] == sum(self.resident()) else None
