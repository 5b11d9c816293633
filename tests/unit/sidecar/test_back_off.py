from kvpool.protocol import deadlines
from kvpool_sidecar.directory.back_off import CALM_SECONDS, FIRST_SECONDS, LONGEST_SECONDS, BackOff


def waits_of_a_fleet(*failure_times):
    fleet = [BackOff() for _ in range(1000)]
    return [sorted(each.after_failure(now) for each in fleet) for now in failure_times]


def test_the_waits_double_up_to_a_limit_and_spread_over_most_of_it():
    for waits, most in zip(waits_of_a_fleet(*range(7)), [0.25, 0.5, 1, 2, 4, 4, 4], strict=True):
        assert most / 4 <= waits[0] < most / 3
        assert most / 2 < waits[500] < most * 3 / 4 < waits[-1] <= most


def test_they_start_again_after_a_calm_but_not_after_a_try_that_times_out():
    slowest_try = LONGEST_SECONDS + deadlines.DIRECTORY_ANSWER
    *_, timed_out, calm = waits_of_a_fleet(0, 1, 2, 2 + slowest_try, 3 + slowest_try + CALM_SECONDS)

    assert calm[-1] <= FIRST_SECONDS < timed_out[0]
