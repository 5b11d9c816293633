import pytest


def _fleet():
    from kvpool_cli.local.fleet import Fleet  # late: the GPU tests need torch and numpy alone

    with Fleet() as fleet:
        yield fleet
        for sidecar in filter(lambda sidecar: sidecar.started, fleet.sidecars):
            print(sidecar.socket, sidecar.log(), sep="\n")  # shown if the test failed


fleet = pytest.fixture(_fleet, name="fleet")
module_fleet = pytest.fixture(_fleet, name="module_fleet", scope="module")
