"""Name the weights that an engine has loaded, so that only engines with the same weights share blocks.

`naming` has the rules, `buckets` lists a model that lies in an object store, and `shared_digests` reads a folder once
for all the engines of a pod. `checksums` shows that the weights after a sleep are those from before it.
`state` says whether they still are those that were named, and `agreement` whether ranks that share experts have the
same.
"""
