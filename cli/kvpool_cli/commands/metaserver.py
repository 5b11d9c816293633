"""`kvpool metaserver`."""

from pathlib import Path

import click

from kvpool_cli.commands.options import (
    admin_option,
    apply_dual_stack,
    dual_stack_option,
    listen_option,
    option,
    token_file_option,
)
from kvpool_common.address import Address
from kvpool_common.api.defaults import DEFAULT_OWNER_THRESHOLD, DEFAULT_POLICY
from kvpool_common.api.limits import MAX_MEMBERS
from kvpool_common.policy import POLICIES
from kvpool_common.process import set_up_logging


@click.command("metaserver")
@listen_option
@admin_option
@dual_stack_option
@option("--policy", type=click.Choice(list(POLICIES)), default=DEFAULT_POLICY, help="The pool's policy.")
@option(
    "--owner-threshold",
    type=click.IntRange(2, MAX_MEMBERS),
    default=DEFAULT_OWNER_THRESHOLD,
    help="Under two-class, a newly saved block with this many owners is a spare.",
)
@token_file_option
def command(
    *, listen: Address, admin: Address, dual_stack: bool, policy: str, owner_threshold: int, token_file: Path | None
) -> None:
    """Keep the directory of who holds which block."""
    set_up_logging()
    from kvpool_metaserver.daemon import run

    listen, admin = apply_dual_stack(listen, dual_stack=dual_stack), apply_dual_stack(admin, dual_stack=dual_stack)
    run(listen=listen, admin=admin, policy=POLICIES[policy], owner_threshold=owner_threshold, token_file=token_file)
