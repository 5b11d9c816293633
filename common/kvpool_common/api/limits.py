"""The limits of one pool, apart from `reports` so that the operator need not load numpy."""

MAX_MEMBERS = 1024
