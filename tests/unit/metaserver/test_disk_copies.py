"""Who writes a block that several members have in memory."""

import math

import numpy as np
import pytest

from kvpool_common.api.reports import DiskClaim, DiskReport
from kvpool_common.policy import POLICIES
from kvpool_metaserver.directory.directory import Directory
from tests.unit.nodes import Node, keys, numbers


@pytest.fixture
def pair():
    directory = Directory(POLICIES["two-class"])
    nodes = [Node(4, directory=directory) for _ in range(2)]
    for node in nodes:
        directory.disks.note_can_write(node.member, True)
        node.save(1)
        node.report()
    return nodes


def writes(node, block=1, *, spare=False, keeps_for=math.inf):
    return bool(node.directory.claim_for_disk(node.member, DiskClaim(keys(block), np.array([spare]), keeps_for))[0])


def on_disks(node):
    return int(node.directory.owners(keys(1), on_disk=True)[0, 0])


def test_the_first_to_ask_writes_and_is_asked_to_refresh_for_the_second(pair):
    first, second = pair

    assert (writes(first), writes(second), on_disks(first)) == (True, False, 1 << first.member)
    assert [numbers(each) for each in first.directory.disks.take_refreshes(first.member)] == [[1]]


def test_of_two_spares_the_last_to_ask_writes(pair):
    assert [writes(node, spare=True) for node in pair] == [False, True]


@pytest.mark.parametrize("order", [1, -1])
def test_a_disk_that_keeps_blocks_far_longer_writes_even_a_spare(pair, order):
    busy, idle = pair
    writes(busy, 2, keeps_for=10)
    asks = {busy: lambda: writes(busy, keeps_for=10), idle: lambda: writes(idle, spare=True)}

    assert {node: asks[node]() for node in pair[::order]} == {busy: False, idle: True}


def test_nothing_is_left_to_a_member_that_cannot_write(pair):
    first, second = pair
    first.directory.disks.note_can_write(second.member, False)

    assert writes(first, spare=True, keeps_for=10)


def test_a_leaving_member_neither_passes_nor_is_relied_on(pair):
    leaving, staying = pair
    leaving.directory.note_going(leaving.member)

    assert (writes(leaving, spare=True), writes(staying, spare=True)) == (True, True)


def test_a_claim_ends_with_its_report_or_its_member(pair):
    first, second = pair
    directory = first.directory
    writes(first)

    directory.disks.apply(first.member, DiskReport(removed=keys(1), added=keys()))
    assert (on_disks(first), writes(second)) == (0, True)
    directory.leave(second.member)
    while directory.sweep():
        pass

    assert (directory.join(), on_disks(first)) == (second.member, 0)
