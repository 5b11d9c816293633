"""A notice is shown without the token, so it shows no credential and no other file."""

import os
from pathlib import Path

import pytest

from kvpool.protocol.notices import STOOD_DOWN, leave_notice, read_notices


@pytest.fixture
def socket_path(tmp_path):
    return str(tmp_path / "socket")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("No weights at https://me:p@ss@host/model.", "No weights at https://***@host/model."),
        ("Cannot list 'az://c/model?sv=1&sig=abc' now", "Cannot list 'az://c/model?***' now"),
        ("ValueError: bad header 'Bearer hf_0123456789'", "ValueError: bad header 'Bearer ***'"),
        ("x" * 395 + "hf_0123456789", "x" * 395 + "***"),
        ("Use vLLM 0.35.1 with s3://bucket/model. Why?", "Use vLLM 0.35.1 with s3://bucket/model. Why?"),
    ],
    ids=["password", "signature", "variable", "at the limit", "nothing secret"],
)
def test_a_notice_has_no_credentials(socket_path, monkeypatch, text, shown):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789\n")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    leave_notice(socket_path, STOOD_DOWN, "An earlier notice.")

    leave_notice(socket_path, STOOD_DOWN, text)

    assert read_notices(socket_path) == {STOOD_DOWN: shown}


@pytest.mark.timeout(30)
@pytest.mark.parametrize("plant", [os.symlink, os.link, lambda _, path: os.mkfifo(path)], ids=["soft", "hard", "pipe"])
def test_a_link_or_a_pipe_in_a_notices_place_is_neither_read_nor_written(socket_path, tmp_path, plant):
    token = tmp_path / "token"
    token.write_text("secret")
    plant(token, Path(f"{socket_path}.{STOOD_DOWN}"))

    assert read_notices(socket_path) == {}
    leave_notice(socket_path, STOOD_DOWN, "text")
    assert token.read_text() == "secret"
