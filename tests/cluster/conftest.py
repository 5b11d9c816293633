import os

import pytest

from harness.cluster import release
from harness.cluster.kube import Namespace, api_server, run

CRD = "crd/kvpools.kvpool.io"


@pytest.fixture(scope="session")
def http():
    if "KVPOOL_TEST_IMAGE" not in os.environ:
        pytest.exit("These tests change a cluster, so they run only through `make test-cluster`.", returncode=2)
    if run("kubectl", "get", CRD, "--ignore-not-found").stdout:
        pytest.exit(f"This cluster has {CRD}, which the tests would remove. Use one without kvpool.", returncode=2)
    with api_server() as client:
        try:
            release.install(client)
            yield client
        finally:
            release.uninstall()
            run("kubectl", "delete", CRD, "--ignore-not-found")


@pytest.fixture
def new_space(http, request):
    made, failures = [], request.session.testsfailed

    def new(**labels):
        made.append(Namespace.new(http, **labels))
        return made[-1]

    yield new
    for space in made:
        if request.session.testsfailed > failures:
            print(space.describe(), Namespace(http, release.SYSTEM).describe())
        space.remove()


@pytest.fixture
def system(http):
    return Namespace(http, release.SYSTEM)


@pytest.fixture
def space(new_space):
    return new_space()
