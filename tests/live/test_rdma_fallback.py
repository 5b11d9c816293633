from harness.support import eventually


def test_a_sidecar_that_is_asked_for_rdma_on_loopback_says_that_it_uses_tcp(fleet, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "rc,tcp")
    fleet.metaserver()
    sidecar = fleet.sidecar()

    status = eventually(lambda: (found := sidecar.get("/v1/status"))["transport"] != "none" and found, 90)

    assert status["transport"] == "tcp"
    assert "Only mlx5" in status["notices"]["rdmaUnused"]
