"""The supervisor's pauses and its log, for a daemon that keeps ending."""

import logging

from kvpool_sidecar.crashes import CrashLoop, records

KILLED = "ended with status -9"


def traceback(error):
    return f'Traceback (most recent call last):\n  File "daemon.py", line 3, in run\n    work()\n{error}\n'


def shown(crash_loop, output):
    return b"".join(filter(crash_loop.is_news, records(output.encode().splitlines(keepends=True)))).decode()


def test_one_crash_is_mended_at_once_and_further_ones_ever_later_up_to_a_limit():
    crash_loop = CrashLoop()

    pauses = [crash_loop.crashed(KILLED, served_seconds=0) for _ in range(2000)]

    assert pauses[:8] == [0, 0.25, 0.5, 1, 2, 4, 8, 10]
    assert set(pauses[8:]) == {10}
    assert [crash_loop.crashed(KILLED, served_seconds=served) for served in (3, 30)] == [7, 0]


def test_a_crash_loop_is_logged_once_and_so_is_each_new_ending_and_the_recovery(caplog):
    caplog.set_level(logging.INFO)
    crash_loop = CrashLoop()

    for ending in [KILLED, KILLED, "is frozen"] * 10:
        crash_loop.crashed(ending, served_seconds=1)
    crash_loop.end()
    crash_loop.end()

    assert [message.split(".")[0] for message in caplog.messages] == [
        "The daemon ended with status -9",
        "The daemon keeps failing",
        "The daemon is frozen",
        "The daemon is steady again, after 30 failures",
    ]


def test_after_a_steady_run_a_crash_is_a_first_one_again(caplog):
    crash_loop = CrashLoop()
    for _ in range(5):
        shown(crash_loop, traceback("KeyError: 1"))
        crash_loop.crashed(KILLED, served_seconds=0)

    crash_loop.end()

    assert shown(crash_loop, traceback("KeyError: 1")) == traceback("KeyError: 1")
    assert crash_loop.crashed(KILLED, served_seconds=0) == 0
    assert caplog.text.count(KILLED) == 2


def test_a_traceback_is_shown_once_whatever_its_numbers_and_a_new_one_is_shown_whole():
    crash_loop, log = CrashLoop(), ""

    for run in range(6):
        log += shown(crash_loop, traceback(f"KeyError: {run}" if run % 2 else f"OSError: at {hex(run + 170)}"))
        crash_loop.crashed(KILLED, served_seconds=0)

    assert log == traceback("OSError: at 0xaa") + traceback("KeyError: 1")


def test_the_log_shows_the_recovery_from_one_crash_but_not_every_start_of_a_crash_loop():
    crash_loop, runs = CrashLoop(), []

    for second in range(4):
        runs.append(shown(crash_loop, f"2026-01-01 00:00:0{second},000 INFO Serving a pool.\n"))
        crash_loop.crashed(KILLED, served_seconds=0)

    assert [bool(run) for run in runs] == [True, True, False, False]
    assert shown(crash_loop, "2026-01-01 00:00:09,000 WARNING Something new.\n")


def test_a_traceback_that_a_kill_cuts_short_is_not_lost():
    assert shown(CrashLoop(), traceback("")[:-5]) == traceback("")[:-5]
