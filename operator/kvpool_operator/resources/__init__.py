"""Build the objects that a pool owns: the metaserver's Deployment and Service, and the Secret with the token.

Each builder is a pure function of the pool, and the reconciler applies what it returns. `containers` has the parts
that the injected containers use too. `bounds` and `fitting` make both kinds meet their namespace's rules.
"""
