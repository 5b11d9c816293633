"""What reaches the disk, and how it comes back."""

import numpy as np
import pytest

from harness.support import eventually, metric
from kvpool.protocol.messages import Checkpoint
from tests.disk.pods import LENGTH, ROWS, SLOTS, prompts
from tests.live.faults.parts import BLOCK, content, frozen, keys_of, leased


def test_prompts_that_have_left_memory_load_from_the_disk_with_no_metaserver(pods):
    pod, chains = pods.start(), prompts("old", 30)

    pod.save(chains[:5])
    assert pod.stats["diskWritten"] == 0, "memory is not about to drop anything"
    pod.save(chains[5:])
    pod.push_out()

    assert pod.whole(chains) == 30
    stats, disk = pod.stats, pod.disk
    assert stats["diskHits"] == stats["localHits"] == 30 * LENGTH == metric(pod.sidecar, "kvpool_disk_hits_total")
    assert (stats["fetchedBytes"], stats["diskDamaged"], leased(pod.sidecar), pod.trouble) == (0, 0, 0, "")
    assert disk["blocks"] == stats["diskWritten"], "a block that came from the disk is not written again"
    assert (disk["bytes"], disk["capacityBlocks"]) == (disk["blocks"] * BLOCK, ROWS)
    assert disk["recentWriteRate"] > 0
    assert disk["driveWritesPerDay"] == pytest.approx(disk["recentWriteRate"] * 86400 / disk["size"], rel=0.01)


def test_blocks_that_the_disk_has_do_not_count_as_unwritten_however_fast_they_pass_through_memory(pods):
    pod, chains = pods.start(), prompts("old", 40)
    pod.save(chains)
    pod.push_out()

    for chain in chains * 5:
        pod.engine.commit_soon(pod.engine.begin(chain))
    pod.engine.sync_directory()

    assert pod.stats["diskUnwritten"]["too_slow"] <= SLOTS, "the blocks that pushed them out"


def test_a_full_disk_drops_what_was_used_longest_ago_and_keeps_to_its_size(pods):
    pod, favourite, others = pods.start(rows=128), prompts("favourite", 1), prompts("others", 40)

    pod.save(favourite)
    for start in range(0, 40, 10):
        pod.save(others[start : start + 10])
        assert pod.whole(favourite) == 1

    assert (pod.whole(others[:10]), pod.whole(others[-12:])) == (0, 12)
    assert pod.disk["blocks"] == 128
    assert pods.bytes_used() <= pod.disk["size"]


@pytest.mark.parametrize("policy", ["lru", "two-class", "keeper"])
def test_the_pool_writes_a_block_once_and_any_pod_loads_it_from_there(pods, policy):
    metaserver = pods.fleet.metaserver("--policy", policy)
    (first, second), chains = pods.start_many(2), prompts("shared", 24)
    reader = pods.start(rows=0)

    for chain in chains:
        first.save([chain])
        second.save([chain])
    for _ in range(2):  # spares go first, so one round may leave some retained blocks
        first.push_out()
        second.push_out()

    assert first.stats["diskWritten"] + second.stats["diskWritten"] <= (24 * LENGTH + 4 * SLOTS)
    assert metaserver.get("/v1/redundancy")["blocks"] == 2 * SLOTS, "it counts memory alone"
    assert reader.whole(chains) == 24
    assert reader.stats["diskHits"] == reader.stats["peerHits"] == 24 * LENGTH
    assert [leased(pod.sidecar) for pod in (first, second, reader)] == [0, 0, 0]


def test_a_long_read_for_a_peer_does_not_cost_the_owner_its_newest_blocks(pods):
    pods.fleet.metaserver()
    owner, reader, chains = pods.start(), pods.start(rows=0), prompts("old", 20)
    owner.save(chains)

    assert reader.load(np.concatenate(chains[:7])) == 7 * LENGTH

    assert (owner.whole(chains[-8:]), owner.stats["diskUnwritten"]["too_slow"]) == (8, 0)


def test_a_peer_loads_a_chain_that_is_longer_than_its_owners_memory(pods):
    pods.fleet.metaserver()
    owner, chains = pods.start(), prompts("long", 20)
    sidecar = pods.fleet.sidecar(size="4Mi")
    pods.fleet.wait_ready()
    owner.save(chains)

    assert pods.attach(sidecar).load(np.concatenate(chains[:16])) == 16 * LENGTH


def test_a_peers_memory_is_asked_before_its_disk(pods):
    pods.fleet.metaserver()
    owner, reader, chains = pods.start(), pods.start(rows=0), prompts("both", SLOTS // LENGTH)

    owner.save(chains)

    assert owner.stats["diskWritten"] > 0
    assert (reader.whole(chains), reader.stats["diskHits"]) == (len(chains), 0)


def test_the_disk_serves_and_writes_while_the_metaserver_is_frozen_and_is_listed_after_its_restart(pods):
    metaserver = pods.fleet.metaserver()
    owner, reader, chains = pods.start(), pods.start(rows=0), prompts("old", 16)

    with frozen(metaserver.pid):
        eventually(lambda: not owner.engine.pool_info.sharing)
        owner.save(chains)
        owner.push_out()
        assert owner.whole(chains[:4]) == 4
    metaserver.kill()
    metaserver.start()

    eventually(lambda: reader.whole(chains) == 16)


def test_a_withdrawn_checkpoint_leaves_the_disk_unless_something_else_has_kept_it(pods):
    pod = pods.start()
    alone, also_prompt, also_finished, second, latest = keys_of("states", 5)[:, None]

    def save_state(key, request, position):
        grant = pod.engine.reserve(key, Checkpoint(request, 0, position, 2))
        pod.engine.attachment.mapping.blocks(grant)[grant.slots] = content(key)[grant.new]
        assert pod.engine.commit(grant) == 1

    firsts = {"a": alone, "b": also_prompt, "c": also_finished}
    for request, key in firsts.items():
        save_state(key, request, 1)
        save_state(second, request, 2)
    pod.engine.save(also_prompt)
    save_state(also_finished, "d", 1)
    pod.engine.end_claims("d")
    pod.push_out()
    for request in firsts:
        save_state(latest, request, 3)

    assert [pod.load(key) for key in (alone, also_prompt, also_finished, second)] == [0, 1, 1, 1]
    pod.stop()
    successor = pods.start()
    assert [successor.load(key) for key in (alone, second, latest)] == [0, 1, 1]


def test_the_write_rate_is_a_days_mean_that_a_restart_does_not_renew(pods):
    pod, chains = pods.start(rate="10"), prompts("many", 40)

    pod.save(chains)

    allowed = 10 * 86400 // (2 * BLOCK)
    assert 0.6 * allowed < pod.stats["diskWritten"] <= allowed
    assert pod.stats["diskUnwritten"]["write_rate"] > 0
    assert pod.disk["heldBack"]
    assert "writeRate" in pod.status["notices"]["diskWriteRate"]
    assert (pod.whole(chains[:4]), pod.trouble) == (4, "")
    pod.stop()
    successor = pods.start(rate="10")
    successor.save(prompts("more", 20))
    assert successor.stats["diskWritten"] <= 1


def test_an_engine_learns_which_located_blocks_are_on_its_own_disk(pods):
    pods.fleet.metaserver()
    (pod, peer), (chain,) = pods.start_many(2), prompts("old", 1)
    pod.save([chain])
    pod.push_out()

    own, others = (each.engine.locate(chain).result() for each in (pod, peer))

    assert [own.found.all(), own.on_disk.all(), others.found.all(), others.on_disk.any()] == [True, True, True, False]
