"""Many streams' requests in one batch, and more of them than a batch takes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvpool.protocol import deadlines
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_metaserver.directory.ownership import Ownership
from tests.unit.metaserver.streams import Stream, service_with
from tests.unit.nodes import keys

FIELDS = ["removed", "saved", "spare", "retained", "taken_over"]
REPORTS = st.dictionaries(st.sampled_from(FIELDS), st.lists(st.integers(0, 30), max_size=3, unique=True), max_size=2)


def reporting(number=1, **fields):
    return pb.Request(report=pb.Report(number=number, **{name: keys(*each).tobytes() for name, each in fields.items()}))


def asking(*blocks):
    return pb.Request(query=keys(*blocks).tobytes())


def streams_of(service, count):
    return [Stream(service, port) for port in range(1, count + 1)]


def hinted(answers):
    """By key and in order, since a batch may group hints in another way."""
    hints = [hint for answer in answers for hint in answer.hints]
    each = [(hint.keys[at : at + 16], hint.promote) for hint in hints for at in range(0, len(hint.keys), 16)]
    return sorted(each, key=lambda hint: hint[0])


@pytest.mark.parametrize("policy", ["two-class", "keeper"])
@given(batches=st.lists(st.lists(REPORTS, min_size=4, max_size=4), max_size=5))
def test_a_batch_is_answered_as_its_requests_would_be_one_by_one(policy, batches):
    def play(size):
        service = service_with(policy)
        streams = streams_of(service, 4)
        requests = [[reporting(number, **each) for each in batch] for number, batch in enumerate(batches, 1)]
        for batch in [*requests, [asking(*range(first, 31)) for first in range(4)]]:
            for start in range(0, 4, size):
                service.serve(list(zip(streams, batch, strict=True))[start : start + size])
        answers = [[(each.owner_counts, each.owner_masks) for each in stream.answers] for stream in streams]
        return answers, [hinted(stream.answers) for stream in streams], service.redundancy()

    assert play(4) == play(1)


def test_a_batch_goes_to_the_table_once_for_its_reports_and_once_for_its_queries(monkeypatch):
    service, calls = service_with(), []
    streams = streams_of(service, 140)
    for name in ("add", "find"):
        method = getattr(Ownership, name)
        monkeypatch.setattr(Ownership, name, lambda *all, method=method: calls.append(method.__name__) or method(*all))

    service.serve([(stream, reporting(saved=[number])) for number, stream in enumerate(streams)])
    service.serve([(stream, asking(number, 139 - number)) for number, stream in enumerate(streams)])

    assert calls == ["add", "find"]
    for number, stream in enumerate(streams):
        masks = stream.answers[-1].owner_masks
        assert (int.from_bytes(masks[:24], "little"), int.from_bytes(masks[24:], "little")) == (0, 1 << 139 - number)


@pytest.mark.parametrize("bad", [reporting(2, saved=[9]), reporting(saved=[9, 9]), pb.Request(query=b"short")])
def test_a_bad_request_ends_its_own_stream_and_no_other_of_its_batch(bad):
    service = service_with()
    streams = streams_of(service, 3)

    service.serve(zip(streams, [reporting(saved=[1]), bad, reporting(saved=[2])], strict=True))

    assert [stream.is_open for stream in streams] == [True, False, True]
    assert [[answer.owner_counts for answer in stream.answers] for stream in streams] == [[b"\1\0"], [], [b"\1\0"]]


def test_the_report_of_a_stream_that_is_replaced_in_the_same_batch_is_dropped():
    service = service_with()
    old, new = streams_of(service, 2)
    new.close()

    service.serve([(old, reporting(saved=[1])), (new, pb.Request(hello=pb.Hello(address="127.0.0.1:1")))])

    assert (old.is_open, old.answers, len(new.answers), service.redundancy().blocks) == (False, [], 1, 0)


def test_queries_beyond_a_batchs_work_are_told_of_no_owners_and_counted(monkeypatch):
    monkeypatch.setattr("kvpool_metaserver.service.QUERIED_KEYS", 4)
    service = service_with()
    owner, *askers = streams_of(service, 7)
    owner.save(1, 2)

    for _ in range(50):
        service.serve([(asker, asking(1, 2)) for asker in askers])

    owners = np.array([[np.frombuffer(each.owner_masks, np.uint64) for each in asker.answers] for asker in askers])
    assert (owners.sum((0, 2)).tolist(), service.shed_queries) == ([4] * 50, 4 * 50)
    assert owners.any((1, 2)).all()  # none is always the one that is shed


def test_reports_beyond_a_batchs_work_wait_their_turn_behind_queries_and_their_senders_stay(monkeypatch):
    monkeypatch.setattr("kvpool_metaserver.service.REPORTED_KEYS", 1)
    now = 0
    service = service_with(clock=lambda: now)
    asker, *senders = streams_of(service, 2 * int(deadlines.FORGET_MEMBER))

    service.serve([(sender, reporting(saved=[number])) for number, sender in enumerate(senders)])

    for answered in range(2, len(senders) + 1):
        assert service.has_work
        now += 1
        assert asker.owners(answered - 1) == [1 << answered]
        assert [len(sender.answers) for sender in senders] == [1] * answered + [0] * (len(senders) - answered)
    assert not service.has_work


def test_a_pause_of_the_metaserver_is_nobodys_silence():
    now = 0
    service = service_with(clock=lambda: now)
    stream = Stream(service, 1)

    now += 2 * deadlines.FORGET_MEMBER
    service.serve([])
    assert (stream.is_open, len(service.statuses())) == (True, 1)

    for _ in range(int(deadlines.FORGET_MEMBER)):
        now += 1
        service.serve([])
    assert (stream.is_open, service.statuses()) == (False, [])
