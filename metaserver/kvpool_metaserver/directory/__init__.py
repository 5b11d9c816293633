"""Who holds which block. It opens no socket and reads no clock, so the simulator runs the same code.

`ownership` is the table, with a row for each key and a bit for each member. `directory` applies reports to it and runs
the policy's hooks. `members` ties the members' numbers to sidecars, `roster` is what the sidecars are told of that, and
`groups` keeps apart those that cannot fetch from each other. `hand_overs` keeps what leaving members have reported.
`disk_copies` has a second table, for the members' disks.
"""
