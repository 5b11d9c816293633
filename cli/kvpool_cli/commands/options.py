"""Flags that several commands share. Imports nothing heavy, since every command loads it."""

import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from kvpool_common.address import Address

CommandFunction = TypeVar("CommandFunction", bound=Callable[..., Any])


def option(flag: str, *names: str, **settings: Any) -> Callable[[CommandFunction], CommandFunction]:
    """A click option that can also be set as a variable: `--pool-dir` as KVPOOL_POOL_DIR."""
    variable = "KVPOOL_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_envvar=True, show_default=True, **settings)


def address(text: str) -> Address:
    return Address.parse(text)


listen_option = option("--listen", type=address, default="127.0.0.1:7471", metavar="HOST:PORT", help="For gRPC.")
admin_option = option("--admin", type=address, default="127.0.0.1:7470", metavar="HOST:PORT", help="For the admin API.")
token_file_option = option(
    "--token-file", type=click.Path(dir_okay=False, path_type=Path), help="The pool's token. Needed off loopback."
)
dual_stack_option = option(
    "--dual-stack", is_flag=True, help="Where told 0.0.0.0, listen on IPv6 too, unless the kernel has it off."
)


def apply_dual_stack(listen: Address, *, dual_stack: bool) -> Address:
    """Turn 0.0.0.0 into [::] if the kernel has IPv6. A manifest cannot just say [::], which fails where it has not."""
    if dual_stack and listen.host == "0.0.0.0" and socket.has_dualstack_ipv6():
        return Address("::", listen.port)
    return listen


def quantity(text: str) -> int:
    """Read a positive amount as Kubernetes writes it: 4M, 64Gi, 1.5e9."""
    from kubernetes.utils import parse_quantity

    try:
        amount = int(parse_quantity(text.strip()))
    except (ValueError, ArithmeticError):
        amount = 0
    if not 0 < amount < 1 << 62:
        raise ValueError(f"{text!r} is not a positive amount. Write it as Kubernetes does, such as 4M, 512Mi or 64Gi.")
    return amount
