"""What must hold once the faults have ended and the load rests, with its clients still attached."""

import secrets
from collections import Counter
from contextlib import ExitStack

import numpy as np

import kvpool
from harness.pool_file import pool_file
from harness.support import eventually
from kvpool.protocol.keys import KeyMaker
from kvpool_sidecar.cache.slots import RETAINED, WRITING
from tests.chaos.board import BLOCK_BYTES, FINGERPRINT, content
from tests.chaos.load import CLIENTS_PER_SIDECAR
from tests.faults import directory_errors

_PATIENCE_SECONDS = 90
_LEAK_SECONDS = 22  # a stuck READ has ended by then, and an engine's forgotten read lease has not expired


def audit(rig):
    sidecars = [node.daemon for node in rig.sidecars]
    round_number = rig.rest()
    _until_none("calls hang in the clients", lambda: np.argwhere(rig.board["resting"] != round_number).tolist())
    _until_none("clients are not attached", lambda: [s.admin for s in sidecars if not _has_its_clients(s)])
    wait_for_no_leak(sidecars)
    _check_bytes(sidecars)
    if rig.policy == "keeper":
        _until_none("some blocks have no keeper, or several", lambda: _miskept(sidecars), _LEAK_SECONDS)
    _share_between_all(sidecars)
    _check_bytes(sidecars)
    _until_none(
        "the directory differs from the pools",
        lambda: directory_errors(rig.metaserver.daemon, sidecars, token_file=rig.token_file),
    )
    rig.check_the_load()
    for node in rig.nodes:
        assert "Traceback" not in node.daemon.log(), f"the daemon at {node.daemon.listen} raised an exception"
    rig.board["rest"] = 0


def wait_for_no_leak(sidecars):
    _until_none("slots or leases leaked", lambda: list(filter(None, map(_leak, sidecars))), _LEAK_SECONDS)


def _until_none(complaint, find, seconds=_PATIENCE_SECONDS):
    found = ["no answer"]

    def is_clean():
        found[:] = find()
        return not found

    try:
        eventually(is_clean, seconds)
    except AssertionError as error:
        raise AssertionError(f"{complaint}: {found}, {error}") from None


def _has_its_clients(sidecar):
    return sidecar.get("/v1/status")["engines"] == CLIENTS_PER_SIDECAR


def _check_bytes(sidecars):
    for sidecar in sidecars:
        table, blocks = pool_file(sidecar)
        ready = table.states >= RETAINED
        assert np.array_equal(blocks[ready], content(table.keys[ready])), f"{sidecar.pool_dir} holds wrong bytes"


def _miskept(sidecars):
    """Count the resident blocks by their number of retained copies, unless that is one."""
    copies = Counter()
    for sidecar in sidecars:
        table = pool_file(sidecar)[0]
        for slot in np.flatnonzero(table.states >= RETAINED):
            copies[table.keys[slot].tobytes()] += int(table.states[slot] == RETAINED)
    return [f"{blocks} blocks have {count}" for count, blocks in Counter(copies.values()).items() if count != 1]


def _share_between_all(sidecars):
    with ExitStack() as stack:
        pools = [
            stack.enter_context(kvpool.connect(sidecar.socket, fingerprint=FINGERPRINT, block_bytes=BLOCK_BYTES))
            for sidecar in sidecars
        ]
        pairs = {(a, b): [secrets.token_bytes(16)] for a in range(len(pools)) for b in range(len(pools)) if a != b}

        def unshared():
            for (source, reader), hashes in list(pairs.items()):
                data, out = content(KeyMaker(FINGERPRINT, BLOCK_BYTES).derive_each(hashes)), bytearray(BLOCK_BYTES)
                if pools[source].save(hashes, data) and pools[reader].load(hashes, out) and out == data.tobytes():
                    del pairs[source, reader]
            return list(pairs)

        _until_none("sharing did not resume between the sidecars", unshared)


def _leak(sidecar):
    status = sidecar.get("/v1/status")
    resident = sum(block_class["blocks"] for block_class in status["classes"].values())
    counts = {
        "leased": status["stats"]["leased"],
        "lost": status["capacityBlocks"] - status["freeBlocks"] - resident,
        "writing": int(np.count_nonzero(pool_file(sidecar)[0].states == WRITING)),
    }
    return (status["name"], counts) if any(counts.values()) else None
