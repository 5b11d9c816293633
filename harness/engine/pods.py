"""Engines that share one pool, each with a sidecar of its own."""


def two_pods(fleet, engines, model, **options):
    """Return two sidecars and their engines. The prefix cache is off by default, so that every hit is the pool's."""
    fleet.metaserver()
    options = {"enable_prefix_caching": False} | options
    sidecars = fleet.sidecar(), fleet.sidecar()
    pair = [engines.engine(model, each, wait=False, **options) for each in sidecars]
    fleet.wait_ready()
    for engine in pair:
        engine.end()
        engine.wait_attached(sharing=True)
    return sidecars, pair
