"""Which connections of a port are shut down, and that no other is."""

import select
import socket
import time
from contextlib import ExitStack

import pytest

from kvpool_common.address import Address
from kvpool_common.serving import strangers
from kvpool_common.serving.strangers import Strangers


class Port:
    def __init__(self, stack, host):
        self._stack = stack
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family, dualstack_ipv6=host.startswith("::ffff"))
        self._listener, self.number = stack.enter_context(listener), listener.getsockname()[1]
        self._host = host.removeprefix("::ffff:")

    def connect(self):
        client = self._stack.enter_context(socket.create_connection((self._host, self.number)))
        self._stack.enter_context(self._listener.accept()[0])
        time.sleep(0.03)  # the kernel tells silence in ticks of up to 10 ms
        return client


@pytest.fixture(params=["127.0.0.1", "::1", "::ffff:127.0.0.1"])
def ports(request):
    with ExitStack() as stack:
        yield Port(stack, request.param), Port(stack, request.param)


def closed(*clients):
    return [bool(select.select([client], [], [], 0.05)[0]) for client in clients]


def test_in_a_crowd_the_most_silent_strangers_go_and_no_member_or_other_port_is_touched(ports):
    port, other_port = ports
    elsewhere, member, talker, silent, newcomer = other_port.connect(), *(port.connect() for _ in range(4))
    watch = Strangers(port.number, most=2)
    watch.welcome(Address(*member.getsockname()[:2]))
    talker.sendall(b"x")

    assert watch.sweep()

    assert closed(elsewhere, member, talker, silent, newcomer) == [False, False, False, True, False]


def test_a_stranger_that_has_long_been_silent_goes_without_a_crowd(ports, monkeypatch):
    member, stranger = ports[0].connect(), ports[0].connect()
    watch = Strangers(ports[0].number, most=2)
    watch.welcome(Address(*member.getsockname()[:2]))
    watch.sweep()
    assert closed(member, stranger) == [False, False]

    monkeypatch.setattr(strangers, "SILENCE_SECONDS", 0.01)
    watch.sweep()

    assert closed(member, stranger) == [False, True]
