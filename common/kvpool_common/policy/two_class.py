"""`two-class`: a copy is a spare if it was fetched, was pulled by a decode engine, or has many owners when it is saved.

This is the policy of PegaFlow's PR 404, as published. A spare never becomes retained again, and the directory only
counts owners.
"""

from kvpool.protocol.keys import Keys
from kvpool_common.api.reports import OwnerCounts
from kvpool_common.policy.base import Policy


class TwoClass(Policy):
    name = "two-class"

    def spares_after_sending(self, sent: Keys) -> Keys:
        return sent

    def spares_by_owner_count(self, saved: Keys, counts: OwnerCounts, threshold: int) -> Keys:
        return saved[counts >= threshold]
