"""The whole published workload in simulation, which takes too long for a unit test."""

import pytest

from tests.unit.cli.support import results


@pytest.mark.timeout(600)
def test_two_class_has_its_published_effect_on_the_published_workload():
    lru, two_class = results("multi-turn", "--policy", "lru,two-class").values()

    assert two_class["redundancy"]["final"] <= 0.74 * lru["redundancy"]["final"]
    assert two_class["redundancy"]["byOwners"]["4+"] <= 0.04 * lru["redundancy"]["byOwners"]["4+"]
    assert two_class["missed"] == lru["missed"] == pytest.approx(2_127_355, rel=0.001)
    assert two_class["fetched"] <= 1.02 * lru["fetched"]
    assert two_class["evicted"] / lru["evicted"] == pytest.approx(1.277, abs=0.02)
