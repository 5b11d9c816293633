"""A policy that the pool and the directory have never heard of works through its hooks alone."""

from kvpool_common.policy.base import DirectoryHooks, Policy
from kvpool_metaserver.directory.directory import Directory
from tests.unit.nodes import Node


class PromoteCopies(Policy):
    """Fetched blocks enter as spares, and the directory then has them retained."""

    name = "promote-copies"
    sends_hints = True

    def directory_hooks(self, directory):
        class Hooks(DirectoryHooks):
            def on_copied(self, members, rows, *, retained):
                directory.send_hints(members, rows, promote=True)

        return Hooks()

    def spares_by_owner_count(self, saved, counts, threshold):
        return saved[counts == 1]


def test_both_halves_of_a_new_policy_take_effect():
    node = Node(4, directory=Directory(PromoteCopies()))
    node.report()
    node.save(1), node.fetch(2)
    assert (node.retained, node.reclaimable) == ({1}, {2})

    node.report(), node.hear()

    assert (node.retained, node.reclaimable) == ({2}, {1})
