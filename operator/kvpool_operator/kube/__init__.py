"""The operator's side of the Kubernetes API: its calls (`api`), what it reads (`models`), and its public `names`.

What the operator reads is decoded into small frozen structs. What it writes or changes stays plain JSON, so that a
field that it does not know is never lost.
"""
