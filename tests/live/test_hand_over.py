"""Live sidecars that leave, and what the others have afterwards. Every load checks its bytes."""

import numpy as np
import psutil
import pytest

import kvpool
from harness.support import bytes_of, eventually, hashes_of, metric
from kvpool.protocol.layout import size_for
from tests.live.faults.parts import BLOCK, agent_of, classes, frozen, keys_of, leased, restart_daemon

SLOTS = 256
LENGTH = 16


def prompts(name, count):
    return [keys_of(f"{name}/{number}", LENGTH) for number in range(count)]


def save(engine, chains):
    assert [engine.save(chain) for chain in chains] == [LENGTH] * len(chains)
    eventually(engine.sync_directory)


def hits(engine, chains):
    return [engine.load(chain) for chain in chains]


def start(fleet, count, *flags, policy="two-class"):
    metaserver = fleet.metaserver("--policy", policy)
    sidecars = [fleet.sidecar(*flags, size=size_for(SLOTS, BLOCK)) for _ in range(count)]
    fleet.wait_ready()
    return metaserver, sidecars


def result_of(metaserver, sidecar):
    name = sidecar.pool_dir.parent.name
    return eventually(lambda: next((each for each in metaserver.get("/v1/hand-overs") if each["name"] == name), None))


def test_two_of_four_leave_at_once_and_every_prompt_stays_with_one_keeper(fleet, attach):
    metaserver, sidecars = start(fleet, 4, policy="keeper")
    engines, shared = [attach(sidecar) for sidecar in sidecars], prompts("shared", 1)
    own = [prompts(number, 7) for number in range(4)]
    for engine, chains in zip(engines, own, strict=True):
        save(engine, chains)
    for engine in engines[2:]:
        save(engine, shared)

    for sidecar in sidecars[2:]:
        sidecar.terminate()
    eventually(lambda: not any(sidecar.running for sidecar in sidecars[2:]))

    everything = [*shared, *(chain for chains in own for chain in chains)]
    eventually(lambda: sum(classes(sidecar)[0] for sidecar in sidecars[:2]) == len(everything) * LENGTH)
    assert (np.array([engine.has(np.concatenate(everything)) for engine in engines[:2]]).any(0)).all()
    taken = sum(sidecar.get("/v1/stats")["takenOver"] for sidecar in sidecars[:2])
    assert metric(metaserver, 'kvpool_hand_over_blocks_total{outcome="handed_over"}') == taken
    assert metric(metaserver, 'kvpool_hand_over_blocks_total{outcome="lost"}') == 0
    assert [leased(sidecar) for sidecar in sidecars[:2]] == [0, 0]
    assert hits(engines[0], own[2][:1] + shared) == [LENGTH] * 2
    assert "and lost none." in sidecars[2].log()


def test_a_pod_whose_engine_has_not_attached_takes_blocks_and_passes_them_on(fleet, attach):
    _, (first, second, third) = start(fleet, 3)
    chains = prompts("old", SLOTS // LENGTH)
    save(attach(first), chains)

    first.stop()
    second.stop()

    assert hits(attach(third), chains) == [LENGTH] * len(chains)
    assert third.get("/v1/stats")["localHits"] == metric(third, "kvpool_taken_over_blocks_total") == SLOTS


@pytest.mark.parametrize("block_bytes", [BLOCK, 2 * BLOCK])
def test_an_engine_of_another_model_gets_an_empty_pool_and_no_more_blocks(fleet, attach, block_bytes):
    metaserver, (first, second, new) = start(fleet, 3)
    save(attach(first), prompts("first", SLOTS // LENGTH))
    save(attach(second), prompts("second", SLOTS // LENGTH))
    first.stop()
    assert classes(new) == (SLOTS, 0)

    with kvpool.connect(new.socket, fingerprint="another", block_bytes=block_bytes) as pool:
        assert classes(new) == (0, 0)
        second.stop()
        assert classes(new) == (0, 0)
        hashes = hashes_of("its own", 3)
        assert pool.save(hashes, bytes_of(hashes, block_bytes)) == 3

    assert {"handedOver": 0, "lost": SLOTS, "cause": "noTaker"}.items() <= result_of(metaserver, second).items()


def test_blocks_keep_their_age_and_class_and_only_last_copies_move(fleet, attach):
    metaserver, (giver, taker) = start(fleet, 2)
    ours, theirs = attach(giver), attach(taker)
    oldest, old, middle, new = prompts("oldest", 2), prompts("old", 8), prompts("middle", 7), prompts("new", 4)
    both, sent = prompts("both", 1), prompts("sent", 1)
    for engine, chains in [(ours, oldest), (theirs, old), (ours, new), (theirs, middle + both), (ours, both + sent)]:
        save(engine, chains)
    ours.demote(sent[0])
    ours.barrier()

    giver.stop()

    assert classes(taker) == (SLOTS - LENGTH, LENGTH)
    assert [all(theirs.has(chain)) for chain in oldest + old] == [False] * 7 + [True] * 3
    assert {"handedOver": 5 * LENGTH, "lost": 2 * LENGTH, "cause": "noRoom"}.items() <= result_of(
        metaserver, giver
    ).items()
    save(theirs, prompts("later", 1 + 3 + 4))
    assert [any(theirs.has(chain)) for chain in sent + old + new + middle] == [False] * 13 + [True] * 7


@pytest.mark.parametrize("policy", ["two-class", "keeper"])
def test_the_takers_spares_of_the_newest_prompts_become_retained_and_make_no_room(fleet, attach, policy):
    metaserver, (giver, taker) = start(fleet, 2, policy=policy)
    ours, theirs = attach(giver), attach(taker)
    ancient, cold, hot = prompts("ancient", 8), prompts("cold", 2), prompts("hot", 8)
    save(theirs, ancient)
    save(ours, cold + hot)
    assert hits(theirs, hot) == [LENGTH] * 8

    giver.stop()

    assert classes(taker) == (SLOTS, 0)
    assert hits(theirs, ancient + cold + hot) == [0] * 2 + [LENGTH] * 16
    assert {"handedOver": 2 * LENGTH, "lost": 0}.items() <= result_of(metaserver, giver).items()


def test_the_leave_file_starts_it_while_the_engine_is_still_served(fleet, attach, tmp_path):
    (leave_file := tmp_path / "leaving").touch()  # as a container that was restarted finds it
    metaserver = fleet.metaserver()
    giver = fleet.sidecar("--leave-file", str(leave_file), "--hand-over-seconds", "120", size=size_for(SLOTS, BLOCK))
    fleet.wait_ready()
    engine, chains = attach(giver), prompts("early", 4)
    save(engine, chains)

    leave_file.touch()
    eventually(lambda: (giver.get("/v1/status")["handOver"] or {}).get("cause") == "noTaker")
    assert engine.save(keys_of("late", 2)) == 0
    taker = fleet.sidecar(size=size_for(SLOTS, BLOCK))

    eventually(lambda: giver.get("/v1/stats")["handedOver"] == 4 * LENGTH)
    assert metric(giver, "kvpool_handed_over_blocks_total") == 4 * LENGTH
    assert hits(engine, chains) == [LENGTH] * 4

    with kvpool.connect(taker.socket, fingerprint="model", block_bytes=BLOCK) as pool:  # evicts them all again
        hashes = hashes_of("busy", SLOTS)
        assert pool.save(hashes, bytes_of(hashes, BLOCK)) == SLOTS
        pool.demote(hashes)
    assert giver.stop() == 0
    assert result_of(metaserver, giver)["lost"] == 0
    assert hits(attach(taker), chains) == [LENGTH] * 4


def test_blocks_from_before_a_takers_reset_do_not_come_back_even_after_its_restart(fleet, attach):
    _, (giver, taker) = start(fleet, 2)
    ours, theirs = attach(giver), attach(taker)
    before, after = prompts("before", 2), prompts("after", 2)
    save(ours, before)
    assert hits(theirs, before) == [LENGTH] * 2
    taker.post("/v1/reset")
    restart_daemon(taker, theirs)
    fleet.wait_ready()
    save(ours, after)
    assert hits(ours, before) == [LENGTH] * 2  # used since, but written before

    giver.stop()

    assert hits(theirs, before + after) == [0, 0, LENGTH, LENGTH]


def test_blocks_from_after_a_givers_reset_are_handed_over_even_after_its_restart(fleet, attach):
    _, (giver, taker) = start(fleet, 2)
    ours, theirs, chains = attach(giver), attach(taker), prompts("after", 2)
    ours.reset()
    save(ours, chains)
    restart_daemon(giver, ours)
    fleet.wait_ready()

    giver.stop()

    assert hits(theirs, chains) == [LENGTH] * 2


def test_a_reset_of_every_engine_reaches_a_new_pod_that_has_taken_blocks_and_a_leaving_one(fleet, attach, tmp_path):
    _, (gone, staying, new) = start(fleet, 3)
    leaving = fleet.sidecar("--leave-file", str(tmp_path / "leaving"), "--hand-over-seconds", "120")
    fleet.wait_ready()
    engine, old, own = attach(staying), prompts("old", 4), prompts("own", SLOTS // LENGTH)
    save(attach(gone), old)
    save(attach(leaving), own)
    save(engine, own)
    (tmp_path / "leaving").touch()
    eventually(lambda: leaving.get("/v1/status")["handOver"])
    gone.stop()
    assert classes(new) == (4 * LENGTH, 0)

    engine.reset()

    eventually(lambda: classes(new) == classes(leaving) == (0, 0))
    assert hits(engine, old + own) == [0] * len(old + own)
    later, newer = attach(new), prompts("newer", 1)
    save(later, newer)
    engine.reset()  # with an engine of its own, it no longer follows
    for each in (engine, later, later):
        eventually(each.sync_directory)
    assert hits(later, newer) == [LENGTH]


def test_a_new_pod_whose_daemon_restarts_drops_what_it_took_and_takes_again(fleet, attach):
    _, (first, second, new) = start(fleet, 3)
    dropped, kept = prompts("first", 2), prompts("second", SLOTS // LENGTH)
    save(attach(first), dropped)
    save(attach(second), kept)
    first.stop()
    restart_daemon(new)
    fleet.wait_ready()

    second.stop()

    assert hits(attach(new), dropped + kept) == [0] * 2 + [LENGTH] * len(kept)


def test_a_leave_file_that_cannot_be_removed_is_ignored_with_a_warning(fleet, attach, tmp_path):
    _, (giver, taker) = start(fleet, 2, "--leave-file", str(tmp_path))
    chains = prompts("saved", 1)
    save(attach(giver), chains)

    giver.stop()

    assert "Ignoring --leave-file" in giver.log()
    assert hits(attach(taker), chains) == [LENGTH]


def test_a_piece_that_is_being_read_when_its_giver_is_reset_is_not_kept(fleet, attach):
    _, (giver, taker) = start(fleet, 2)
    ours, theirs, chains = attach(giver), attach(taker), prompts("reset", 1)
    save(ours, chains)

    with frozen(agent_of(taker).pid):
        giver.terminate()
        eventually(lambda: leased(taker))
        giver.post("/v1/reset")
    giver.stop()

    eventually(lambda: not leased(taker))
    assert hits(theirs, chains) == [0]


def test_a_frozen_taker_is_passed_over_and_cannot_hold_the_pod_past_its_time(fleet, attach):
    metaserver, (first, second, stuck) = start(fleet, 3, "--hand-over-seconds", "10")
    engines, chains = [attach(sidecar) for sidecar in (first, second, stuck)], prompts("first", 4)
    save(engines[0], chains)
    save(engines[1], prompts("second", 1))  # so that the other has more room

    with frozen(*(each.pid for each in [psutil.Process(stuck.pid), agent_of(stuck)])):
        assert first.stop() == 0

    assert hits(engines[1], chains) == [LENGTH] * 4
    assert result_of(metaserver, first)["lost"] == 0
    eventually(lambda: not leased(stuck))


def test_a_leaving_sidecar_waits_for_its_only_taker_to_get_a_new_agent(fleet, attach):
    _, (giver, taker) = start(fleet, 2)
    ours, theirs, chains = attach(giver), attach(taker), prompts("patience", 2)
    save(ours, chains)

    with frozen((agent := agent_of(taker)).pid):
        giver.terminate()
        eventually(lambda: leased(taker))
        agent.kill()
    giver.stop()

    assert hits(theirs, chains) == [LENGTH] * 2


def test_a_leaving_sidecar_asks_again_if_its_only_taker_is_slow_to_say_what_room_it_has(fleet, attach):
    _, (giver, taker) = start(fleet, 2)
    ours, theirs, chains = attach(giver), attach(taker), prompts("patience", 2)
    save(ours, chains)

    with frozen(taker.daemon_pid()):
        giver.terminate()
        eventually(lambda: "Cannot hand blocks over" in giver.log())
    giver.stop()

    assert hits(theirs, chains) == [LENGTH] * 2


def test_with_no_seconds_a_sidecar_gives_nothing(fleet, attach):
    metaserver, (giver, other) = start(fleet, 2, "--hand-over-seconds", "0")
    chains = prompts("kept", 1)
    save(attach(giver), chains)

    assert giver.stop() == 0

    assert hits(attach(other), chains) == [0]
    assert metaserver.get("/v1/hand-overs") == []
