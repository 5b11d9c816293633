import importlib

import pytest

from kvpool.vllm import releases
from kvpool.vllm.adapter.known import FINGERPRINTED, HARMLESS, table
from kvpool.vllm.adapter.known.classified import Classified

NEWER = Classified(
    fields={
        "Cache": table((HARMLESS, "A limit.", "size mode")),
        "Events": table((HARMLESS, "Only observes.", "topic")),
    },
    variables=table((HARMLESS, "A port.", "PORT")),
)


def test_a_release_judges_a_field_otherwise_and_leaves_the_newer_tables_alone():
    older = NEWER.amended(Classified(fields={"Cache": table((FINGERPRINTED, "Changes a page.", "mode"))}))

    assert older.harmless_fields == {"size", "topic"}
    assert NEWER.harmless_fields == {"size", "mode", "topic"}


def test_what_a_release_lacks_has_no_entry():
    older = NEWER.without(classes="Events", fields={"Cache": "size"}, variables="PORT")

    assert ({kind: set(entries) for kind, entries in older.fields.items()}, older.variables) == (
        {"Cache": {"mode"}},
        {},
    )


@pytest.mark.parametrize("names", [{"variables": "HOST"}, {"fields": {"Cache": "HOST"}}, {"fields": {"Other": "HOST"}}])
def test_a_name_that_is_not_listed_cannot_be_dropped(names):
    with pytest.raises(ValueError, match="HOST is dropped but not listed"):
        NEWER.without(**names)


@pytest.mark.parametrize("release", releases.ADAPTERS)
def test_each_adapters_tables_can_be_built_from_the_shared_ones(release):
    assert importlib.import_module(f"{releases.adapter_for(release)}.known").KNOWN
