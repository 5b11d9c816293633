"""Two sidecars and their metaserver, and the engines that tests attach to them."""

from harness.engine.nursery import MODELS, Engine, engine_options
from harness.support import eventually


class Pods:
    def __init__(self, fleet):
        self._fleet, self.metaserver = fleet, fleet.metaserver()
        self.here, self.there = fleet.sidecar(), fleet.sidecar()
        self._earlier = {}
        fleet.wait_ready()

    def begin(self, policy="two-class"):
        """Empty the pools, put them under `policy`, and count from here."""
        if self.metaserver.get("/v1/redundancy")["policy"] != policy:
            self.metaserver.kill()
            self.metaserver.flags = ["--policy", policy]
            self.metaserver.start()
            self._fleet.wait_ready()
        for sidecar in (self.here, self.there):
            eventually(lambda: sidecar.get("/v1/status")["policy"] == policy)  # noqa: B023
            sidecar.post("/v1/reset")
            self._earlier[sidecar] = sidecar.get("/v1/stats")
        eventually(lambda: not self.listed())

    def count(self, sidecar, counter):
        return sidecar.get("/v1/stats")[counter] - self._earlier[sidecar][counter]

    def listed(self):
        return self.metaserver.get("/v1/redundancy")["ownerRecords"]

    def start_engines(self, nursery, model, *, keep=2, options=({}, {})):
        """Return a real engine on each sidecar. They get the connector from the plugin."""
        engines = []
        for sidecar, own in zip((self.here, self.there), options, strict=True):
            engines.append(engine := nursery.process(sidecar, {"KVPOOL_DECODE_CHECKPOINTS": str(keep)}, Engine))
            engine.call("harness.engine.tweaks:be_patient")
            own = engine_options(model, skip_tokenizer_init=True, enable_prefix_caching=True, **own)
            engine.begin("start", str(MODELS / model), **own)
        for engine in engines:
            engine.end()
            engine.wait_attached(sharing=True)
        return engines


def held(sidecar, unit="blocks"):
    return sum(each[unit] for each in sidecar.get("/v1/classes")["classes"].values())
