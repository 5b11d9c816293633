"""Which pools have a reconciler."""

import asyncio
from unittest.mock import Mock

from msgspec.structs import replace

from kvpool_operator.pools import Pools
from tests.unit.operator.builders import pool

SUCCESSOR = replace(pool(), metadata=replace(pool().metadata, uid="u2"))


def running_after_each(*steps):
    """Return the uids of the pools whose reconcilers run, after each step."""
    running = []

    def new_reconciler(of):
        async def run():
            running.append(of.metadata.uid)
            try:
                await asyncio.Event().wait()
            finally:
                running.remove(of.metadata.uid)

        return Mock(run=run)

    async def play():
        pools, seen = Pools(new_reconciler), []
        for method, argument in steps:
            method(pools, argument)
            await asyncio.sleep(0)
            seen.append(list(running))
        return seen

    return asyncio.run(play())


def test_a_pool_is_reconciled_only_while_the_replica_leads():
    leads = [(Pools.set_leading, leading) for leading in (True, False, True)]

    seen = running_after_each((Pools.changed, pool()), *leads, (Pools.changed, pool()), (Pools.deleted, pool()))

    assert seen == [[], ["u1"], [], ["u1"], ["u1"], []]


def test_the_late_news_of_a_pools_end_spares_its_successor():
    seen = running_after_each(
        (Pools.set_leading, True), (Pools.changed, pool()), (Pools.changed, SUCCESSOR), (Pools.deleted, pool())
    )

    assert seen == [[], ["u1"], ["u2"], ["u2"]]
