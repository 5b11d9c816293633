import numpy as np
import pytest

from kvpool_common.api.limits import MAX_MEMBERS
from kvpool_common.api.reports import Report
from kvpool_common.policy import POLICIES
from kvpool_metaserver.directory import ownership
from kvpool_metaserver.directory.directory import Directory
from kvpool_metaserver.directory.ownership import DirectoryFull
from kvpool_sidecar.cache import reports
from kvpool_sidecar.fetch.routes import exclude_owner, longest_run
from tests.unit.nodes import Node, keys, numbers


def directory_of(*holdings):
    directory = Directory(POLICIES["two-class"])
    for blocks in holdings:
        directory.apply(directory.join(), Report(1, saved=keys(*blocks)))
    return directory


def test_redundancy_counts_blocks_by_their_owners():
    directory = directory_of([1, 2, 3, 4, 5], [2, 3, 4, 5], [3, 4, 5], [4, 5], [5])

    assert directory.redundancy() == (5, 15, {"1": 1, "2": 1, "3": 1, "4+": 2})
    assert directory.redundancy().average == 3


def test_removals_come_first_and_may_repeat_or_name_what_is_not_held():
    directory = directory_of([1, 2], [3])

    directory.apply(0, Report(2, removed=keys(1, 1, 2, 3, 9), spare=keys(2, 2)))

    assert directory.owners(keys(1, 2, 3, 9)).ravel().tolist() == [0, 0b01, 0b10, 0]
    assert directory.redundancy()[:2] == (2, 2)


def test_a_gap_in_the_reports_is_refused():
    with pytest.raises(ValueError, match="new stream"):
        directory_of([1]).apply(0, Report(3))


def test_a_hidden_member_is_neither_offered_nor_counted_until_it_is_shown():
    directory = directory_of([1], [1], [])

    directory.hide(0)
    assert directory.apply(2, Report(2, saved=keys(1))).tolist() == [2]
    assert directory.owners(keys(1), asker=2).item() == 0b010

    directory.show(0)
    assert directory.owners(keys(1), asker=2).item() == 0b011


def test_a_number_is_not_reused_before_its_records_are_gone():
    directory = directory_of(range(50_000), [1])
    directory.leave(0)

    assert directory.join() == 2
    while directory.sweep():
        pass

    assert directory.join() == 0
    assert directory.redundancy()[:2] == (1, 1)


def test_one_pass_over_the_table_frees_the_numbers_of_all_that_have_left(monkeypatch):
    monkeypatch.setattr("kvpool_metaserver.directory.directory._SWEEP_STEP", 512)
    directory = directory_of(*([member, member + 1, 5000] for member in range(MAX_MEMBERS)))  # 1,027 rows
    for member in range(1, MAX_MEMBERS):
        directory.leave(member)
    with pytest.raises(DirectoryFull, match="Try again"):
        directory.join()

    assert [directory.sweep() for _ in range(3)] == [True, True, False]

    assert directory.redundancy()[:2] == (3, 3)
    assert [directory.join() for _ in range(1, MAX_MEMBERS)] == list(range(1, MAX_MEMBERS))


def test_a_member_that_leaves_during_a_pass_loses_the_records_that_the_pass_is_beyond(monkeypatch):
    monkeypatch.setattr("kvpool_metaserver.directory.directory._SWEEP_STEP", 4)
    directory = directory_of([1], range(2, 10))
    directory.leave(1)
    assert directory.sweep()

    directory.leave(0)
    while directory.sweep():
        pass

    assert (directory.redundancy().blocks, directory.join()) == (0, 0)


def test_members_past_64_are_found_up_to_the_limit():
    directory = directory_of(*[[]] * (MAX_MEMBERS - 1), [7])

    assert longest_run(directory.owners(keys(7)), first=0) == (MAX_MEMBERS - 1, 1)
    with pytest.raises(DirectoryFull, match="at most 1024 members"):
        directory.join()


def test_the_longest_unbroken_run_wins_and_ties_take_turns():
    owners = directory_of([1, 3, 4, 5], [1, 2, 3], [1, 2, 3]).owners(keys(1, 2, 3, 4, 5))

    assert [longest_run(owners, first=first) for first in range(4)] == [(1, 3), (1, 3), (2, 3), (1, 3)]
    assert longest_run(owners[3:], first=0) == (0, 2)
    exclude_owner(owners, 0)
    assert longest_run(owners[3:], first=0) is None


def test_a_new_stream_lists_the_whole_pool_while_it_changes():
    node, rng = Node(10_000), np.random.default_rng(0)
    node.save(*range(10_000))
    node.directory = directory = Directory(POLICIES["two-class"])
    node.join()

    for head in rng.integers(0, 20_000, 4):
        directory.apply(node.member, node.reports.take())
        node.save(*range(head, head + 5000))
    node.report()

    everything = keys(*range(25_000))
    assert set(numbers(everything[directory.owners(everything).ravel() != 0])) == node.resident


def test_a_report_queue_that_overflows_stops_until_a_new_stream(monkeypatch):
    monkeypatch.setattr(reports, "MAX_BACKLOG", 10)
    node = Node(4, directory=Directory(POLICIES["two-class"]))

    for block in range(10):
        node.save(block)

    assert node.reports.overflowed
    assert not node.reports.pending


def test_a_full_directory_refuses_new_blocks_and_keeps_those_that_it_has(monkeypatch):
    monkeypatch.setattr(ownership, "MAX_BLOCKS", 8)
    directory = Directory(POLICIES["two-class"])
    first, second = directory.join(), directory.join()
    directory.apply(first, Report(1, saved=keys(*range(6))))

    with pytest.raises(DirectoryFull, match="Split the pool"):
        directory.apply(second, Report(1, saved=keys(0, 6, 7, 8)))

    assert directory.redundancy()[:2] == (6, 6)
    directory.apply(first, Report(2, removed=keys(0, 1, 2), saved=keys(6, 7, 8)))
    assert directory.owners(keys(0, 8)).any(1).tolist() == [False, True]
