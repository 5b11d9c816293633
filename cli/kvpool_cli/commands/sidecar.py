"""`kvpool sidecar`: check the flags, and become the sidecar's supervisor."""

import grp
import math
import os
import sys
from contextlib import suppress
from pathlib import Path

import click

from kvpool.protocol.socket_path import check_socket_path
from kvpool_cli.commands.options import (
    admin_option,
    apply_dual_stack,
    dual_stack_option,
    listen_option,
    option,
    quantity,
    token_file_option,
)
from kvpool_common.address import Address
from kvpool_common.api.defaults import DEFAULT_HAND_OVER_SECONDS, default_write_rate
from kvpool_common.api.roles import Role
from kvpool_sidecar.settings import DiskSettings, Settings

_SMALLEST_POOL = 8 << 10
_SMALLEST_DISK = 16 << 10
_MAX_NAME = 253
_NO_GROUP = (1 << 32) - 1  # chown reads it as -1


def _pool_size(text: str) -> int:
    size = quantity(text)
    if size < _SMALLEST_POOL:
        raise ValueError(f"{text!r} is {size} bytes, too small for a pool. Add a unit, as in 512Mi or 64Gi.")
    return size


def _disk_size(text: str) -> int:
    size = quantity(text)
    if size < _SMALLEST_DISK:
        raise ValueError(f"{text!r} is {size} bytes, too small for a disk. Add a unit, as in 500Gi or 2Ti.")
    return size


def _write_rate(text: str) -> int:
    return quantity(text.strip().removesuffix("/s"))


def _socket_path(text: str) -> str:
    check_socket_path(text)
    return text


def _group(text: str) -> int:
    """Read a group's name or number. Only root can give files to a group that it is not in."""
    try:
        group = int(text) if text.isdecimal() and int(text) < _NO_GROUP else grp.getgrnam(text).gr_gid
    except KeyError:
        raise ValueError(f"This machine has no group {text!r}. Give a name or number from `getent group`.") from None
    if os.geteuid() != 0 and group not in (os.getegid(), *os.getgroups()):
        raise ValueError(f"The sidecar's user is not in group {text}. Add it to that group, or name one from `id`.")
    return group


def _seconds(text: str | float) -> float:
    with suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    raise ValueError(f"{text!r} is not a number of seconds. Give one with no unit, such as 25, or 0 for no hand-over.")


def _addresses(text: str) -> list[str]:
    return [str(Address.parse(each)) for each in text.split(",")]


@click.command("sidecar")
@option("--size", type=_pool_size, required=True, metavar="BYTES", help="All of the pool's file, such as 64Gi.")
@option("--pool-dir", required=True, metavar="DIR", help="A folder on hugetlbfs or tmpfs, for the pool's file.")
@option("--socket", type=_socket_path, required=True, metavar="PATH", help="The Unix socket for engines.")
@option("--socket-group", type=_group, metavar="GROUP", help="Let this group's engines in, beside this user's.")
@option("--open-socket", is_flag=True, help="Let anyone who reaches the socket's folder read and write the pool.")
@listen_option
@admin_option
@dual_stack_option
@option("--advertise", metavar="HOST[:PORT]", help="Where peers reach this sidecar, if not at --listen.")
@option("--metaserver", type=_addresses, metavar="HOST:PORT[,...]", help="Its addresses. Without it, no sharing.")
@option("--role", type=click.Choice([r.value for r in Role]), help="By default the engine's own, or else mixed.")
@option("--name", help="In the directory. By default the advertised address.")
@token_file_option
@option("--open-nixl", is_flag=True, help="Let anyone who reaches NIXL's ports read and write the pool.")
@option(
    "--hand-over-seconds",
    type=_seconds,
    default=DEFAULT_HAND_OVER_SECONDS,
    metavar="SECONDS",
    help="How long it may take to give its blocks to other sidecars when it leaves. 0 is off.",
)
@option("--leave-file", metavar="PATH", help="Begin that as soon as this file appears, ahead of the signal to stop.")
@option("--disk-dir", metavar="DIR", help="A folder for the blocks that memory drops. Sidecars may share it.")
@option("--disk-size", type=_disk_size, metavar="BYTES", help="What this sidecar may use of it, such as 2Ti.")
@option(
    "--disk-write-rate",
    type=_write_rate,
    metavar="BYTES",
    help="A second, as a day's mean.  [default: three times --disk-size a day]",
)
@option("--disk-ephemeral", is_flag=True, help="The folder ends with the sidecar, so write nothing there on leaving.")
@option("--keep-trying", is_flag=True, help="Never exit, even if a port is busy.")
def command(
    *,
    size: int,
    pool_dir: str,
    socket: str,
    socket_group: int | None,
    open_socket: bool,
    listen: Address,
    admin: Address,
    dual_stack: bool,
    advertise: str | None,
    metaserver: list[str] | None,
    role: str | None,
    name: str | None,
    token_file: Path | None,
    open_nixl: bool,
    hand_over_seconds: float,
    leave_file: str | None,
    disk_dir: str | None,
    disk_size: int | None,
    disk_write_rate: int | None,
    disk_ephemeral: bool,
    keep_trying: bool,
) -> None:
    """Hold one pod's blocks, and exchange them with peers."""
    advertised = _advertised(listen, advertise)
    if name and len(name) > _MAX_NAME:
        raise click.UsageError(f"--name has {len(name)} characters and the limit is {_MAX_NAME}. Shorten it.")
    if open_socket and socket_group is not None:
        raise click.UsageError("--open-socket lets every user in, and --socket-group only some. Choose one.")
    settings = Settings(
        size=size,
        pool_dir=pool_dir,
        socket=socket,
        socket_group=socket_group,
        open_socket=open_socket,
        listen=apply_dual_stack(listen, dual_stack=dual_stack),
        admin=apply_dual_stack(admin, dual_stack=dual_stack),
        advertised=advertised,
        metaservers=metaserver or [],
        name=name or str(advertised),
        role=Role(role) if role else None,
        token_file=str(token_file) if token_file else None,
        open_nixl=open_nixl,
        keep_trying=keep_trying,
        hand_over_seconds=hand_over_seconds,
        leave_file=leave_file,
        disk=_disk(disk_dir, disk_size, disk_write_rate, ephemeral=disk_ephemeral),
    )
    # A fresh interpreter, so that the long-lived supervisor carries none of this command's imports.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "kvpool_sidecar.supervisor", settings.to_json()])


def _disk(folder: str | None, size: int | None, write_rate: int | None, *, ephemeral: bool) -> DiskSettings | None:
    if folder and size:
        return DiskSettings(
            os.path.abspath(os.path.expanduser(folder)), size, write_rate or default_write_rate(size), ephemeral
        )
    if folder or size or write_rate or ephemeral:
        missing = "--disk-size, such as 2Ti" if folder else "--disk-dir"
        raise click.UsageError(f"A disk needs both a folder and a size. Add {missing}.")
    return None


def _advertised(listen: Address, advertise: str | None) -> Address:
    """Return where peers reach this sidecar. A host with no port gets that of --listen."""
    advertised = listen
    if advertise:
        has_port = advertise.count(":") == 1 or "]:" in advertise
        try:
            advertised = Address.parse(advertise if has_port else str(Address(advertise.strip("[] "), listen.port)))
        except ValueError as error:
            raise click.UsageError(f"--advertise {advertise!r} is no host. Give this machine's IP address.") from error
    if advertised.is_wildcard:
        raise click.UsageError(f"Peers cannot reach {advertised}. Set --advertise to this machine's IP address.")
    return advertised
