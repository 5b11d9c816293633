"""The pool's bookkeeping."""
