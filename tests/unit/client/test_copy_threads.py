import threading

import pytest

from kvpool.copy_threads import CopyThreads


def fail():
    raise OSError("broken")


def test_parts_run_side_by_side():
    meeting, arrivals = threading.Barrier(3, timeout=60), []

    CopyThreads().run(lambda: arrivals.append(meeting.wait()), [lambda: arrivals.append(meeting.wait())] * 2)

    assert sorted(arrivals) == [0, 1, 2]


def test_the_caller_does_every_part_where_no_thread_can_start():
    done, usual = [], threading.stack_size(1 << 60)

    try:
        CopyThreads().run(lambda: done.append(0), [lambda: done.append(1), lambda: done.append(2)])
    finally:
        threading.stack_size(usual)

    assert done == [0, 1, 2]


def test_another_threads_failure_reaches_the_caller():
    begun = threading.Event()

    with pytest.raises(OSError, match="broken"):
        CopyThreads().run(begun.wait, [lambda: (begun.set(), fail())])


def test_a_failure_is_raised_only_when_no_part_runs_any_more():
    begun, may_end, ended = threading.Event(), threading.Event(), threading.Event()

    def own():
        begun.wait()
        threading.Timer(0.2, may_end.set).start()
        fail()

    with pytest.raises(OSError, match="broken"):
        CopyThreads().run(own, [lambda: (begun.set(), may_end.wait(), ended.set())])

    assert ended.is_set()
