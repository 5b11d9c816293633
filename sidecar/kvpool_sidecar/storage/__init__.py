"""The pool's memory."""
