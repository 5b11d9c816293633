"""kvpool against the hardware and its peers. Run `make bench`; the manual's page on benchmarks has the method.

A module in `rows` measures a few rows of the table. It has a `testbed` start the contenders, each a store from `stores`
under a `synthetic_engine` in a process of its own. They take turns, and are compared round by round, since a shared
machine's speed drifts. `results` holds the samples, `report` and `chart` show them, and `document` puts them in the
manual. `prefill_decode`, `checkpoints` and `operator_load` are benchmarks of their own, each with a target in `make`.

Invariant: a contender that gives wrong bytes or a wrong answer gets no time.
"""
