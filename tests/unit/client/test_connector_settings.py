"""The connector's settings: where each comes from, and which are refused."""

import pytest

from kvpool.engine.stand_down import Unsupported
from kvpool.protocol import notices
from kvpool.vllm.settings import FROM_PLUGIN, ConnectorSettings, checkpoints_to_keep
from tests.unit.client.fake_engine import DENSE, HYBRID


@pytest.fixture(autouse=True)
def pod_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("KVPOOL_SOCKET", "socket")
    monkeypatch.setenv("KVPOOL_SALT", "pod")
    monkeypatch.setenv("KVPOOL_DECODE_CHECKPOINTS", " 2 ")
    monkeypatch.delenv("KVPOOL_ROLE", raising=False)
    monkeypatch.chdir(tmp_path)  # notices are files beside the socket


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({}, {"socket": "socket", "role": "mixed", "salt": "pod", "decode_checkpoints": 2, "by_hand": True}),
        ({"socket": "other", "salt": ""}, {"socket": "other", "salt": ""}),
        ({"role": " decode "}, {"role": "decode", "loads": False}),
        ({"role": "prefill"}, {"loads": True}),
        ({"decode_checkpoints": ""}, {"decode_checkpoints": 0}),
        ({FROM_PLUGIN: {}}, {"by_hand": False}),
    ],
)
def test_a_key_of_the_connector_outranks_its_variable(extra, expected):
    settings = ConnectorSettings.read(extra)

    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"slat": "x"}, "no setting 'slat'"),
        ({"socket": ""}, "Set KVPOOL_SOCKET"),
        ({"role": "both"}, "one of prefill, decode, mixed"),
        ({"decode_checkpoints": -1}, "not a number of checkpoints"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(extra, cause):
    with pytest.raises(Unsupported, match=cause):
        ConnectorSettings.read(extra)


def test_checkpoints_that_cannot_work_stop_an_engine_if_they_were_set_on_the_connector():
    with pytest.raises(Unsupported, match="no Mamba layers"):
        checkpoints_to_keep(ConnectorSettings.read({"decode_checkpoints": 2}), DENSE)


def test_the_pools_checkpoints_are_turned_off_with_a_notice_until_an_engine_can_keep_them():
    settings = ConnectorSettings.read({})

    assert checkpoints_to_keep(settings, DENSE) == 0
    assert "no Mamba layers" in notices.read_notices("socket")[notices.CHECKPOINTS_OFF]

    assert checkpoints_to_keep(settings, HYBRID) == 2
    assert notices.read_notices("socket") == {}
