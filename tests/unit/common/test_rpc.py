from types import SimpleNamespace

import grpc
import pytest

from kvpool_common.address import Address
from kvpool_common.serving.rpc import caller_of


class Aborted(Exception):
    pass


def call_from(peer):
    def abort(code, details):
        raise Aborted(code)

    return SimpleNamespace(peer=lambda: peer, abort=abort)


@pytest.mark.parametrize(("peer", "host"), [("ipv4:10.0.0.7:5000", "10.0.0.7"), ("ipv6:%5B::1%5D:5000", "::1")])
def test_a_caller_is_known_by_its_address(peer, host):
    assert caller_of(call_from(peer)) == Address(host, 5000)


@pytest.mark.parametrize("peer", ["", "unknown"])
def test_a_call_with_no_address_is_ended_and_not_logged_as_a_crash(peer):
    with pytest.raises(Aborted) as aborted:
        caller_of(call_from(peer))

    assert aborted.value.args == (grpc.StatusCode.UNAVAILABLE,)
