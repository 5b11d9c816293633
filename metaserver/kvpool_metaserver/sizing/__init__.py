"""Work out the hit rate that the pool would have with other amounts of memory or disk. No I/O, and no clock.

Sidecars send a sample of their engines' lookups and saves, chosen by the blocks' hashes as in SHARDS (Waldspurger and
others, FAST 2015). `backlog` puts them in the order of time. `stack` finds how many other blocks were used since each
was used last, which is the least memory with which an LRU cache would still have it. `tally` counts the hits that
follow for each size, and `curve` keeps five minutes of that. `capacity` says what size memory and disks make together,
`held_back` whether a write rate may have cost hits, and `advice` puts it all in words.
"""
