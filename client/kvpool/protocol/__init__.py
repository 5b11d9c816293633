"""What an engine and the daemons must agree on. These are kvpool's most stable contracts.

- `keys` and `layout` are stored in the pool's file, so a change to either needs a new format and a migration.
- `index` and `key_table` are the reading and the writing half of one hash table, which engines map.
- `messages` cross the socket. They may change with `PROTOCOL`, since an engine's client comes from its sidecar's image.
- `bypass` names the causes for which a request may run without the pool.
- `deadlines` say how long each side waits for the other.
- `notices` are files by which an engine that cannot attach says why. `plain_files` opens such files safely.

Import nothing in this file: the plugin loads `notices` on any Python.
"""
