"""Who can get at the socket and the pool's file on one machine."""

import os
import stat
import types

import click
import pytest

import kvpool
from harness.support import bytes_of, hashes_of
from kvpool_cli.commands.sidecar import command as sidecar_command
from kvpool_common.errors import StartupError
from kvpool_sidecar.engines.listener import listen_for_engines, prepare_socket_folder
from kvpool_sidecar.storage.pool_file import PoolFile

# A group that files do not get by themselves, where this user has one to give.
GROUP = 4242 if os.geteuid() == 0 else max(os.getgroups(), key=lambda group: group != os.getegid())


@pytest.fixture(params=[0o000, 0o022, 0o077], ids=oct)
def umask(request):
    before = os.umask(request.param)
    yield
    os.umask(before)


@pytest.fixture
def folder(fleet):
    """Like /run: anyone may pass through."""
    fleet.folder.chmod(0o755)
    return fleet.folder


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def listen(path, *, group=None, open_socket=False):
    settings = types.SimpleNamespace(socket=str(path), socket_group=group, open_socket=open_socket)
    prepare_socket_folder(settings)
    listen_for_engines(settings).close()


@pytest.mark.usefixtures("umask")
def test_by_default_all_that_is_created_is_closed_from_its_first_moment(folder, monkeypatch):
    modes_before_a_change, chmod = [], os.chmod

    def noting_chmod(path, *arguments, **options):
        modes_before_a_change.append(mode(path))
        chmod(path, *arguments, **options)

    monkeypatch.setattr(os, "chmod", noting_chmod)

    listen(folder / "a/b/socket")
    PoolFile(folder / "c/d", 1 << 20)

    assert {str(path.relative_to(folder)): mode(path) for path in folder.rglob("*")} == {
        **dict.fromkeys(("a", "a/b", "c", "c/d"), 0o700),
        **dict.fromkeys(("a/b/socket", "c/d/pool"), 0o600),
    }
    assert set(modes_before_a_change) == {0o700, 0o600}


@pytest.mark.usefixtures("umask")
def test_a_group_may_connect_and_create_files_but_not_open_the_pools_file(folder):
    listen(folder / "a/b/socket", group=GROUP)
    PoolFile(folder / "a/b", 1 << 20)

    opened = [folder / name for name in ("a", "a/b", "a/b/socket")]
    assert [mode(path) for path in opened] == [0o710, 0o1770, 0o660]
    assert {path.stat().st_gid for path in opened} == {GROUP}
    assert mode(folder / "a/b/pool") == 0o600


@pytest.mark.usefixtures("umask")
def test_in_a_pods_volume_any_user_may_connect(folder):
    folder.chmod(0o777)

    listen(folder / "socket", open_socket=True)

    assert mode(folder / "socket") == 0o666


def test_what_the_last_run_left_open_is_closed_and_no_block_is_lost(fleet):
    sidecar, hashes, out = fleet.sidecar("--open-socket"), hashes_of("a", 3), bytearray(3 * 256)
    fleet.wait_ready()
    with kvpool.connect(sidecar.socket, fingerprint="m", block_bytes=256) as pool:
        assert pool.save(hashes, bytes_of(hashes, 256)) == 3
    sidecar.kill()
    sidecar.pool_dir.chmod(0o755)
    (sidecar.pool_dir / "pool").chmod(0o666)

    sidecar.flags.remove("--open-socket")
    sidecar.start()
    fleet.wait_ready()

    assert (mode(sidecar.socket), mode(sidecar.pool_dir / "pool")) == (0o600, 0o600)
    with kvpool.connect(sidecar.socket, fingerprint="m", block_bytes=256) as pool:
        assert pool.load(hashes, out) == 3
    assert out == bytes_of(hashes, 256).tobytes()


def test_a_sidecar_lets_its_group_into_a_folder_that_also_holds_the_pool(fleet, folder):
    both = folder / "new"
    fleet.sidecar("--socket-group", str(GROUP), "--pool-dir", str(both), "--socket", str(both / "socket"))

    fleet.wait_ready()

    assert [(mode(path), path.stat().st_gid) for path in (both, both / "socket")] == [(0o1770, GROUP), (0o660, GROUP)]


@pytest.mark.parametrize(
    ("socket", "cure"), [("theirs/socket", r"chmod g\+rwx,\+t \S+/theirs`"), ("theirs/new/socket", r"g\+x \S+/theirs`")]
)
def test_a_folder_that_keeps_the_group_out_is_reported_and_left_alone(folder, socket, cure):
    (folder / "theirs").mkdir(0o700)

    with pytest.raises(StartupError, match=cure):
        listen(folder / socket, group=GROUP)

    assert mode(folder / "theirs") == 0o700


def test_a_folder_in_which_anyone_could_replace_the_socket_is_refused(folder):
    folder.chmod(0o777)
    with pytest.raises(StartupError, match="chmod o-w"):
        listen(folder / "socket")

    folder.chmod(0o1777)
    listen(folder / "socket")
    assert mode(folder / "socket") == 0o600


def test_a_folder_or_a_pool_file_of_another_users_is_refused(folder, monkeypatch):
    (folder / "pool").touch()
    if os.geteuid() == 0:
        for path in (folder, folder / "pool"):
            os.chown(path, 4242, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 4242)

    with pytest.raises(StartupError, match=r"could replace the socket.*--socket-group"):
        listen(folder / "socket")
    with pytest.raises(StartupError, match=r"could read and forge its blocks. Remove it"):
        PoolFile(folder, 1 << 20)


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        (["--socket-group", "no-such-group"], "getent group"),
        (["--socket-group", "4294967295"], "getent group"),
        (["--socket-group", "4243"], "Add it to that group"),
        (["--socket-group", str(os.getegid()), "--open-socket"], "Choose one"),
    ],
)
def test_a_bad_group_names_its_cure(monkeypatch, flags, cure):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)

    with pytest.raises(click.UsageError) as error:
        sidecar_command(["--size", "1Mi", "--pool-dir", "p", "--socket", "s", *flags], standalone_mode=False)

    assert cure in error.value.format_message()
