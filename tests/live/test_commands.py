"""The daemons' flags and variables, and what a user sees who gets them wrong."""

import os
import socket
import subprocess
import sys

import click
import pytest

import kvpool
from harness.support import eventually
from kvpool_cli.commands.metaserver import command as metaserver_command
from kvpool_cli.commands.sidecar import command as sidecar_command
from kvpool_cli.local.processes import DaemonProcess
from kvpool_common.address import Address
from kvpool_sidecar.settings import Settings

KVPOOL = [sys.executable, "-m", "kvpool_cli"]
REQUIRED = ["--size", "1Gi", "--pool-dir", "pool", "--socket", "socket"]


@pytest.fixture
def settings(monkeypatch):
    """Run `kvpool sidecar` up to where it becomes the supervisor."""

    def parse(*flags):
        handed = []
        monkeypatch.setattr(os, "execv", lambda _, arguments: handed.append(arguments[-1]))
        sidecar_command(flags, standalone_mode=False)
        return Settings.from_json(*handed)

    return parse


def fails_in_one_line(*arguments):
    ran = subprocess.run([*KVPOOL, *arguments], capture_output=True, text=True, timeout=120)
    assert ran.returncode != 0
    [line] = (ran.stdout + ran.stderr).splitlines()
    return line


@pytest.mark.parametrize("command", [sidecar_command, metaserver_command])
def test_every_flag_has_a_variable(command):
    assert [flag.envvar for flag in command.params] == [f"KVPOOL_{flag.name.upper()}" for flag in command.params]


def test_addresses_default_to_loopback(settings):
    found = settings(*REQUIRED)

    assert (str(found.listen), str(found.admin), found.name) == ("127.0.0.1:7471", "127.0.0.1:7470", "127.0.0.1:7471")


@pytest.mark.parametrize(
    ("text", "size"), [("1.5Gi", 3 << 29), (" 64Mi ", 64 << 20), ("2G", 2 * 10**9), ("1e6", 10**6)]
)
def test_sizes_are_written_as_in_kubernetes(settings, text, size):
    assert settings(*REQUIRED, "--size", text).size == size


@pytest.mark.parametrize(
    ("advertise", "address"),
    [("10.0.0.1", "10.0.0.1:9"), ("pod:7", "pod:7"), ("fd00::1", "[fd00::1]:9"), ("[fd00::1]:7", "[fd00::1]:7")],
)
def test_advertise_takes_a_host_with_or_without_a_port(settings, advertise, address):
    assert str(settings(*REQUIRED, "--listen", "0.0.0.0:9", "--advertise", advertise).advertised) == address


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        (["--size", "64GB"], "such as 4M, 512Mi or 64Gi"),
        (["--size", "-1Gi"], "not a positive amount"),
        (["--size", "NaN"], "not a positive amount"),
        (["--size", "64"], "Add a unit"),
        (["--listen", "7471"], "Write it like 127.0.0.1:7471"),
        (["--listen", "127.0.0.1:99999"], "not HOST:PORT"),
        (["--metaserver", "http://a:1"], "not HOST:PORT"),
        (["--listen", "0.0.0.0:7471"], "Set --advertise"),
        (["--listen", "[::]:7471"], "Set --advertise"),
        (["--role", "both"], "'prefill', 'decode', 'mixed'"),
        (["--socket", "x" * 108], "1 to 107 bytes"),
    ],
)
def test_a_bad_flag_names_its_cure(settings, flags, cure):
    with pytest.raises(click.UsageError) as error:
        settings(*REQUIRED, *flags)

    assert cure in error.value.format_message()


@pytest.mark.parametrize(("kernel_has_ipv6", "host"), [(True, "::"), (False, "0.0.0.0")])
def test_dual_stack_widens_only_the_wildcard_and_only_if_the_kernel_can(settings, monkeypatch, kernel_has_ipv6, host):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: kernel_has_ipv6)
    flags = [*REQUIRED, "--listen", "0.0.0.0:9", "--advertise", "fd00::1"]

    found = settings(*flags, "--dual-stack")

    assert (found.listen, found.admin.host) == ((host, 9), "127.0.0.1")
    assert settings(*flags).listen.host == "0.0.0.0"


def test_a_bad_flag_ends_in_one_line():
    assert "'--policy'" in fails_in_one_line("metaserver", "--policy", "fifo")


@pytest.mark.parametrize(("command", "flag"), [("metaserver", "--listen"), ("sidecar", "--admin")])
def test_a_busy_port_ends_in_one_line(fleet, command, flag):
    daemon = getattr(fleet, command)(start=False)

    with socket.create_server(Address.parse(getattr(daemon, flag[2:]))):
        line = fails_in_one_line(command, "--listen", daemon.listen, "--admin", daemon.admin, *daemon.flags)

    assert line.endswith(f"Address already in use. Choose another address with {flag}.")


def test_with_keep_trying_a_sidecar_outlasts_a_busy_port(fleet):
    sidecar = fleet.sidecar("--keep-trying", start=False)

    with socket.create_server(Address.parse(sidecar.listen)):
        sidecar.start()
        eventually(lambda: "Address already in use" in sidecar.log(), seconds=90)

    eventually(sidecar.is_ready, seconds=90)


def test_a_sidecar_runs_on_variables_alone_and_shares_its_folder_with_none(fleet):
    folder, ports = fleet.folder, (fleet.free_port(), fleet.free_port())
    api, spare = DaemonProcess("sidecar", folder / "api", [], ports=ports), fleet.sidecar(start=False)
    variables = {"SIZE": "1Mi", "POOL_DIR": folder, "SOCKET": folder / "s", "LISTEN": api.listen, "ADMIN": api.admin}
    variables |= {"ROLE": "decode", "NAME": "pod-1"}
    environment = os.environ | {f"KVPOOL_{name}": str(value) for name, value in variables.items()}

    with subprocess.Popen([*KVPOOL, "sidecar"], env=environment) as sidecar:
        try:
            eventually(api.is_ready, seconds=90)
            second = ["sidecar", "--listen", spare.listen, "--admin", spare.admin, *spare.flags]
            assert "Give each its own --pool-dir" in fails_in_one_line(*second, "--pool-dir", str(folder))
            with kvpool.connect(folder / "s", fingerprint="m", block_bytes=16) as pool:
                assert pool.save([bytes(16)], bytes(16)) == 1
            assert {"name": "pod-1", "role": "decode"}.items() <= api.get("/v1/status").items()
        finally:
            sidecar.terminate()
    assert sidecar.returncode == 0


def test_too_little_memory_is_reported_with_the_sizes_and_allocates_nothing(fleet):
    sidecar = fleet.sidecar(size="64Ti")

    eventually(lambda: "needs 67108864 MiB of memory" in sidecar.request("GET", "/readyz")[1], seconds=90)

    assert sidecar.request("GET", "/readyz")[0] == 503
    assert "lower the pool's size" in sidecar.get("/v1/status")["notices"]["memory"]
    assert (sidecar.pool_dir / "pool").stat().st_size == 0
    with kvpool.connect(sidecar.socket, fingerprint="m", block_bytes=16) as pool:
        assert pool.save([bytes(16)], bytes(16)) == 0


def test_a_token_file_in_another_encoding_ends_in_one_line(fleet):
    metaserver = fleet.metaserver(start=False)
    (fleet.folder / "token").write_text("s3cret", encoding="utf-16")

    line = fails_in_one_line(
        "metaserver", "--listen", metaserver.listen, "--admin", metaserver.admin, "--token-file", fleet.folder / "token"
    )

    assert "UTF-8" in line
