"""Work out a pool's status and its Events from its pods and from what its metaserver says.

`diagnosis` finds what keeps each pod from sharing, and `advisories` what only holds it back. `sharing` sums that up in
one condition, and `pool_status` lays out the status. `events` and `hand_overs` choose the Events. Only
`metaserver_client` does I/O, and no module reads a clock.

Invariant: the size of the status does not grow with the number of pods.
"""
