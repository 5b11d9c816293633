import pytest

from kvpool_operator.injection.pool_numbers import AmbiguousValue, with_fractions_as_text


@pytest.mark.parametrize(("written", "stored"), [(0.5, "0.5"), (1e-07, "0.0000001"), (2, 2), ("500m", "500m")])
@pytest.mark.parametrize("container", ["sidecar", "metaserver"])
def test_a_fraction_becomes_text_and_nothing_else_changes(container, written, stored):
    def manifest(cpu):
        return {"spec": {"salt": 2, container: {"resources": {"requests": {"cpu": cpu}, "limits": {"cpu": cpu}}}}}

    assert with_fractions_as_text(manifest(written)) == manifest(stored)


@pytest.mark.parametrize("manifest", [{}, {"spec": None}, {"spec": {"sidecar": {"resources": [0.5]}}}])
def test_a_wrong_shape_is_left_to_the_schema(manifest):
    assert with_fractions_as_text(manifest) == manifest


@pytest.mark.parametrize("salt", [1.1, True])
def test_a_salt_that_yaml_may_have_changed_is_refused(salt):
    with pytest.raises(AmbiguousValue, match="Put it in quotes"):
        with_fractions_as_text({"spec": {"salt": salt}})
