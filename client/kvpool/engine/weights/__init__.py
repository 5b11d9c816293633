"""Name the weights that an engine has loaded, so that only engines with the same weights share blocks.

`naming` has the rules, and `buckets` lists a model that lies in an object store.
"""
