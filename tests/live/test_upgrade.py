"""What the metaserver reports while engines of two releases of kvpool are in one pool."""

from contextlib import ExitStack, closing

from harness.support import eventually
from kvpool.protocol.messages import Identity
from kvpool.session.session import Session


def test_an_earlier_release_does_not_count_towards_the_fingerprints_that_raise_an_alert(fleet):
    metaserver = fleet.metaserver()
    engines = {"old": 1, "new": 2, "new, with another dtype": 2}
    sidecars = [fleet.sidecar() for _ in engines]
    fleet.wait_ready()

    with ExitStack() as sessions:
        for sidecar, (fingerprint, release) in zip(sidecars, engines.items(), strict=True):
            identity = Identity(fingerprint, 256, parts={"versions": f"vLLM 0.35.0, format {release}"})
            session = Session(sidecar.socket, engine=f"engine{release}", identity=identity, deadline=30)
            sessions.enter_context(closing(session))
        eventually(lambda: {member["fingerprint"] for member in metaserver.get("/v1/members")} == engines.keys())

        assert "\nkvpool_fingerprints 2.0\n" in metaserver.metrics_text()
