"""What the metaserver reports while engines of two releases of kvpool, or of vLLM, are in one pool."""

from contextlib import ExitStack, closing

from harness.support import eventually
from kvpool.protocol.messages import Identity
from kvpool.session.session import Session


def test_another_release_does_not_count_towards_the_fingerprints_that_raise_an_alert(fleet):
    metaserver = fleet.metaserver()
    engines = {
        "old kvpool": "vLLM 0.35.0, format 1",
        "usual": "vLLM 0.35.0, format 2",
        "another dtype": "vLLM 0.35.0, format 2",
        "new vLLM": "vLLM 0.36.0, format 2",
    }
    sidecars = [fleet.sidecar() for _ in engines]
    fleet.wait_ready()

    with ExitStack() as sessions:
        for sidecar, (fingerprint, versions) in zip(sidecars, engines.items(), strict=True):
            identity = Identity(fingerprint, 256, parts={"versions": versions})
            session = Session(sidecar.socket, engine=fingerprint, identity=identity, deadline=30)
            sessions.enter_context(closing(session))
        eventually(lambda: {member["fingerprint"] for member in metaserver.get("/v1/members")} == engines.keys())

        assert "\nkvpool_fingerprints 2.0\n" in metaserver.metrics_text()
