"""A pod needs a restart for what its user has changed, and never for a new release of the operator."""

import msgspec
import pytest
from msgspec.structs import replace

from kvpool_operator.injection.pod_settings import pod_settings
from kvpool_operator.injection.stamp import changed_since, chosen_fields, stamp
from kvpool_operator.kube.models import SidecarSpec
from tests.unit.operator.builders import SCHEMA, pod, pool, with_defaults

SIDECAR = {
    "port": 9000,
    "image": "i",
    "env": [{"name": "A", "value": "b"}],
    "resources": {"limits": {"cpu": 2}},
    "imagePullSecrets": [{"name": "s"}],
    "securityContext": {"runAsUser": 5},
}
EVERYTHING = {"salt": "2", "hugePageSize": "2Mi", "decodeCheckpoints": 2, "sidecar": SIDECAR}
# As the first release wrote them.
STAMP_OF_DEFAULTS = (
    "size=02bfbb85,hugePageSize=12ae32cb,decodeCheckpoints=5feceb66,salt=12ae32cb,sidecar=435de8bb,role=12ae32cb"
)
STAMP_OF_EVERYTHING = (
    "size=02bfbb85,hugePageSize=ddb448ce,decodeCheckpoints=d4735e3a,salt=cc11310c,sidecar=929a800f,role=12ae32cb"
)


class LaterSidecarSpec(SidecarSpec, frozen=True):
    threads: int = 4000


def later(**sidecar):
    of = pool()
    return pod_settings(pod("a"), replace(of, spec=replace(of.spec, sidecar=LaterSidecarSpec(**sidecar))))


@pytest.mark.parametrize(("spec", "released"), [({}, STAMP_OF_DEFAULTS), (EVERYTHING, STAMP_OF_EVERYTHING)])
def test_the_first_releases_stamp_still_holds(spec, released):
    assert changed_since(pod_settings(pod("a"), pool(**spec)), released) == []


@pytest.mark.parametrize("field", SIDECAR)
def test_each_field_of_the_sidecar_counts(field):
    changed = pod_settings(pod("a"), pool(sidecar={field: SIDECAR[field]}))
    assert changed_since(changed, STAMP_OF_DEFAULTS) == ["sidecar"]


def test_a_field_that_a_later_release_adds_counts_only_once_it_is_set():
    today = stamp(pod_settings(pod("a"), pool()))

    assert changed_since(later(threads=4000), today) == []
    assert changed_since(later(threads=8), today) == ["sidecar"]


def test_nothing_that_the_crd_fills_in_looks_as_if_the_user_had_set_it():
    filled = with_defaults({}, SCHEMA["properties"]["spec"]["properties"]["sidecar"])

    assert chosen_fields(msgspec.convert(filled, SidecarSpec)) == {}
