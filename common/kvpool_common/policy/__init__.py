"""Reclaim policies: which copies of a block are spares, and so are evicted first.

A policy has a half in each sidecar's pool and a half in the metaserver's directory, and both stand in its one file.
To add one, subclass `base.Policy`, list it here, and add its name to the CRD's enum.
"""

from kvpool_common.policy import base, keeper, lru, two_class

POLICIES: dict[str, base.Policy] = {
    policy.name: policy
    for policy in (
        lru.Lru(),
        two_class.TwoClass(),
        keeper.Keeper(),
    )
}
