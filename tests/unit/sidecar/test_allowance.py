import pytest

from kvpool_sidecar.disk.allowance import Allowance

DAY, SLOT = 86_400, 1000


def writes_by_day(blocks_at, days):
    allowance, written = Allowance(rate=SLOT), [0] * days
    for now in range(0, days * DAY, 60):
        count = allowance.admit(blocks_at(now), SLOT, now)
        allowance.spend(count * SLOT, now)
        written[now // DAY] += count
    return written


def test_a_daily_peak_within_the_mean_goes_at_full_speed():
    assert writes_by_day(lambda now: 1400 if now % DAY < 3600 else 0, 3) == [84_000] * 3


def test_endless_demand_gets_one_days_credit_and_then_the_rate():
    first, *later = writes_by_day(lambda now: 5000, 3)

    assert first <= 2 * DAY
    assert later == [pytest.approx(DAY, rel=0.01)] * 2


def test_an_empty_bucket_does_not_trickle():
    allowance = Allowance(rate=SLOT)
    allowance.spend(allowance.admit(DAY + 1, SLOT, 0) * SLOT, 0)

    assert [allowance.admit(100, SLOT, now) for now in (5, 599, 600)] == [0, 0, 100]
