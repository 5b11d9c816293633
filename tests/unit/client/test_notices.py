"""Each engine's notice is its own. It is shown without the token, so it shows no credential and no other file."""

import fcntl
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from kvpool.protocol.notices import STOOD_DOWN, clear_notice, leave_notice, read_notices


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
def test_a_link_or_a_pipe_in_a_notices_place_is_not_read(socket_path, tmp_path, plant):
    token = tmp_path / "token"
    token.write_text("secret")
    plant(token, Path(f"{socket_path}.{STOOD_DOWN}.0-0.{'a' * 32}"))

    with token.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert read_notices(socket_path) == {}


@contextmanager
def another_engine(socket_path, text, ranks):
    program = "from kvpool.protocol.notices import *; "
    program += f"leave_notice({socket_path!r}, STOOD_DOWN, {text!r}, {ranks}); print(flush=True); input()"
    environment = {"PYTHONPATH": str(Path(__file__).parents[3] / "client")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", program], env=environment, **pipes) as process:
        process.stdout.readline()
        yield
        process.kill()


def test_a_notice_outlasts_another_engines_good_start_but_not_its_own_engine(socket_path, tmp_path):
    with another_engine(socket_path, "Why.", range(3, 4)):
        clear_notice(socket_path, STOOD_DOWN)
        assert read_notices(socket_path) == {STOOD_DOWN: "Data parallel rank 3: Why."}

    assert read_notices(socket_path) == {}
    clear_notice(socket_path, STOOD_DOWN)
    assert list(tmp_path.iterdir()) == []


def test_what_several_ranks_say_is_said_once(socket_path):
    with another_engine(socket_path, "Why.", range(8, 10)):
        for text, rank, shown in [
            ("Why.", 10, "ranks 8 to 10: Why."),
            ("Why.", 12, "ranks 8, 9, 12: Why."),
            ("Else.", 12, "ranks 8 to 9: Why. Data parallel rank 12: Else."),
        ]:
            leave_notice(socket_path, STOOD_DOWN, text, range(rank, rank + 1))
            assert read_notices(socket_path) == {STOOD_DOWN: f"Data parallel {shown}"}
