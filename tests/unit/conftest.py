from hypothesis import HealthCheck, settings

# The default is seeded, so that a commit passes or fails everywhere alike, and nothing in it depends on speed.
# `pytest --hypothesis-profile explore` looks for new failures.
_untimed = settings(deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow])
settings.register_profile("seeded", _untimed, derandomize=True, max_examples=50, stateful_step_count=50)
settings.register_profile("explore", _untimed, derandomize=False, max_examples=500, stateful_step_count=100)


def pytest_configure(config):
    settings.load_profile(config.getoption("hypothesis_profile") or "seeded")
