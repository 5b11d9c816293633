"""Work out the hit rate that the pool would have with other amounts of memory. No I/O, and no clock.

Sidecars send a sample of their engines' lookups and saves, chosen by the blocks' hashes as in SHARDS (Waldspurger and
others, FAST 2015). `backlog` puts them in the order of time. `stack` finds how many other blocks were used since each
was used last, which is the least memory with which an LRU cache would still have it. `tally` counts the hits that
follow for each size, `curve` keeps five minutes of that, and `advice` puts it in words.
"""
