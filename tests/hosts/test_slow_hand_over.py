"""A hand-over over a link that is too slow for its time."""

import shutil
import time

import numpy as np

from harness.support import eventually
from kvpool.protocol.layout import size_for
from kvpool_common.api.hand_over import EXIT_SECONDS, HandOver
from tests.hosts.parts import in_a_network_of_its_own
from tests.live.faults.parts import keys_of, leased

BLOCK = 64 << 10
PROMPTS, LENGTH = 16, 25  # 25 MiB, which take the link over 5 s
RATE = "40mbit"
TOO_FEW_SECONDS = 2
SIZE = size_for(PROMPTS * LENGTH, BLOCK)


def fill_and_stop(hosts, giver, name, seconds):
    """Return the prompts, the most recently used first, and the metaserver's record."""
    hosts.fleet.wait_ready()
    engine = hosts.attach(giver, BLOCK)
    chains = [keys_of(f"{name}/{number}", LENGTH, BLOCK) for number in range(PROMPTS)]
    assert [engine.save(chain) for chain in chains] == [LENGTH] * PROMPTS
    assert engine.load(chains[0]) == LENGTH
    eventually(engine.sync_directory)

    told = time.monotonic()
    assert giver.stop() == 0
    assert time.monotonic() - told <= seconds + EXIT_SECONDS

    return [chains[0], *chains[:0:-1]], HandOver.model_validate(hosts.metaserver.get("/v1/hand-overs")[-1])


def test_with_too_little_time_the_newest_prefixes_arrive_and_the_advised_time_saves_all():
    def test(hosts):
        giver = hosts.sidecar("--hand-over-seconds", str(TOO_FEW_SECONDS), size=SIZE)
        taker = hosts.sidecar(size=2 * SIZE)
        giver.host.limit(RATE)
        hosts.fleet.wait_ready()
        engine = hosts.attach(taker, BLOCK)

        chains, record = fill_and_stop(hosts, giver, "hurried", TOO_FEW_SECONDS)

        here = engine.has(np.concatenate(chains))
        arrived = sum(here)
        assert LENGTH <= arrived < PROMPTS * LENGTH
        assert all(here[:arrived])  # so whole prefixes in order, and then at most the head of one more
        assert sum(engine.load(chain) for chain in chains) == arrived
        assert (record.handed_over, record.lost, record.cause) == (arrived, PROMPTS * LENGTH - arrived, "noTime")
        assert record.describe() in giver.log()
        assert f"A grace period of {record.grace_seconds_needed} s would have saved it all" in giver.log()

        seconds = record.grace_seconds_needed - EXIT_SECONDS
        shutil.rmtree(giver.pool_dir)
        giver.flags[-1] = str(seconds)
        hosts.start_again(giver)
        eventually(lambda: not leased(taker))  # a READ that was cut off keeps its slots until it is over

        chains, record = fill_and_stop(hosts, giver, "advised", seconds)

        assert (record.handed_over, record.lost) == (PROMPTS * LENGTH, 0)
        assert [engine.load(chain) for chain in chains] == [LENGTH] * PROMPTS

    in_a_network_of_its_own(test, 4)
