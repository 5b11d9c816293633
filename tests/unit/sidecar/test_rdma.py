"""When the transport is called RDMA. The device's files are laid out as the kernel does; no device is at hand."""

import pytest

from kvpool_sidecar.transport.rdma import rdma_notice, uses_rdma

CHOSEN = {"UCX_TLS": "rc,tcp", "UCX_NET_DEVICES": "rdma0:1,eth0"}


def machine(root, *, driver="mlx5_core", opened="dev/infiniband/uverbs3"):
    device = root / "sys/class/infiniband_verbs/uverbs3"
    for folder in (device / "device", root / "proc/self/fd"):
        folder.mkdir(parents=True)
    (device / "ibdev").write_text("rdma0\n")
    (device / "device/driver").symlink_to(f"../../bus/pci/drivers/{driver}")
    (root / "proc/self/fd/9").symlink_to(root / opened)
    return root


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, True),
        ({"UCX_TLS": "dc_x"}, True),
        ({"UCX_TLS": "^cuda", "UCX_NET_DEVICES": "all"}, True),
        ({"UCX_TLS": "tcp"}, False),
        ({"UCX_TLS": "tcp,ud:aux"}, False),
        ({"UCX_TLS": "^ib"}, False),
        ({"UCX_NET_DEVICES": "eth0"}, False),
        ({"UCX_NET_DEVICES": "^rdma0:1"}, False),
    ],
)
def test_an_open_device_counts_only_if_ucx_is_told_to_use_it(tmp_path, variables, expected):
    assert uses_rdma(CHOSEN | variables, machine(tmp_path)) is expected


@pytest.mark.parametrize("other", [{"driver": "efa"}, {"opened": "dev/infiniband/rdma_cm"}])
def test_another_kind_of_device_does_not_count(tmp_path, other):
    assert not uses_rdma(CHOSEN, machine(tmp_path, **other))


def test_only_one_who_asked_for_rdma_and_got_tcp_is_told():
    assert "Only mlx5" in rdma_notice(CHOSEN, "tcp")
    for variables, network in [(CHOSEN, "rdma"), (CHOSEN, None), ({}, "tcp"), ({"UCX_TLS": "^dc,rc"}, "tcp")]:
        assert rdma_notice(variables, network) is None
