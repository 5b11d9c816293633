import grpc
import pytest

from kvpool_common.address import Address
from kvpool_common.serving.rpc import Refusal, parse_caller


@pytest.mark.parametrize(("peer", "host"), [("ipv4:10.0.0.7:5000", "10.0.0.7"), ("ipv6:%5B::1%5D:5000", "::1")])
def test_a_caller_is_known_by_its_address(peer, host):
    assert parse_caller(peer) == Address(host, 5000)


@pytest.mark.parametrize("peer", ["", "unknown"])
def test_a_call_with_no_address_is_ended_and_not_logged_as_a_crash(peer):
    with pytest.raises(Refusal) as refusal:
        parse_caller(peer)

    assert refusal.value.code == grpc.StatusCode.UNAVAILABLE
