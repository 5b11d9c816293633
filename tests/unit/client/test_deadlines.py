"""Whoever waits must wait longer than whoever works."""

import pytest

from kvpool.protocol import deadlines as d

ORDERS = {
    "a fetch and its last call to the peer end before the engine gives up": (
        d.FETCH_PROGRESS + d.PEER_CALL,
        d.REMOTE_CALL,
    ),
    "a peer's lease outlasts the engine's patience": (d.REMOTE_CALL, d.PEER_LEASE),
    "an agent is killed only for a READ that can no longer be confirmed": (d.PEER_LEASE, d.STUCK_READ),
    "a fetch's own blocks stay leased for as long as it may run": (max(d.STUCK_READ, d.WHOLE_FETCH), d.READ_LEASE),
    "a fetch that waits in a queue says so before the engine gives up": (2 * d.FETCH_HEARTBEAT, d.REMOTE_CALL),
    "a fetch that is expected soon does not count as stalled": (d.QUICK_FETCH, d.STALLED_FETCH),
    "the directory answers before the search gives up": (d.DIRECTORY_QUERY, d.LOCATE),
    "a search stops holding up the queue before it gives up": (d.QUEUE_PLACE, d.LOCATE),
    "an engine waits for one stalled piece at least": (d.REMOTE_CALL, d.WHOLE_FETCH),
    "an agent that waits for its gate does not count as frozen": (d.GATE_CONNECT, d.FROZEN_AGENT),
    "a gate admits for as long as its callers try": (max(d.GATE_KNOCK, d.GATE_CONNECT), d.GATE_ADMIT),
    "an engine gives up a handshake before the sidecar does": (d.HANDSHAKE, d.SLOW_ENGINE),
    "the queries that are sent at three times the load are in time": (3 * d.DIRECTORY_BEHIND, d.DIRECTORY_QUERY),
    "a slow query does not make the metaserver count as away": (d.DIRECTORY_QUERY, d.DIRECTORY_ANSWER),
    "a stream outlasts a short absence of the metaserver": (d.DIRECTORY_ANSWER, d.DIRECTORY_SILENCE),
    "one lost heartbeat hides no member": (2 * d.MEMBER_HEARTBEAT, d.HIDE_MEMBER),
    "a member is hidden before it is forgotten": (d.HIDE_MEMBER, d.FORGET_MEMBER),
    "peers are sent elsewhere before a frozen daemon is replaced": (d.HIDE_MEMBER, d.FROZEN_DAEMON),
    "a daemon that is stopping has time to drain": (d.DRAIN + d.LAST_ANSWERS + d.CLOSE_DISK, d.STOP_DAEMON),
    "a lookup that waits for the disk and the directory is in time": (d.DISK_ADOPTION + d.DIRECTORY_QUERY, d.LOCATE),
    "a peer with a stuck disk leaves time to try another owner": (d.PEER_DISK + d.PEER_CALL, d.FETCH_PROGRESS),
    "a reset is answered in time whatever the disk does": (2 * d.RECORD_RESET, d.SCHEDULER_CALL),
}


@pytest.mark.parametrize("rule", ORDERS)
def test_the_deadlines_keep_their_order(rule):
    shorter, longer = ORDERS[rule]
    assert shorter < longer
