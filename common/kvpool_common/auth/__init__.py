"""The pool's token, and how it is proved."""
