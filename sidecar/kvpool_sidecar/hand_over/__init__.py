"""Move a leaving pod's last copies to pods that stay.

The leaving sidecar offers its blocks piece by piece. A *taker* fetches each piece as it would from any peer, by a
lease, a READ and a release, so a hand-over can serve no byte that a fetch could not.

`plan` chooses the taker of each piece, and `giver` works through the plan. Those two do no I/O, and the simulator runs
them too. In the daemon, `departure` starts and ends the giver, `remote` makes its calls, and `taker` answers them.
`wire` turns offers into messages and back.
"""
