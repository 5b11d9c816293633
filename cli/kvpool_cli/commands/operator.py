"""`kvpool operator`."""

import asyncio
from pathlib import Path

import click

from kvpool_cli.commands.options import address, apply_dual_stack, dual_stack_option, option
from kvpool_common.address import Address
from kvpool_common.process import set_up_logging


@click.command("operator")
@option("--image", required=True, help="The image that metaservers and sidecars run: the operator's own.")
@option("--image-pull-policy", type=click.Choice(["IfNotPresent", "Always", "Never"]), default="IfNotPresent")
@option("--listen", type=address, default="127.0.0.1:9443", metavar="HOST:PORT", help="Where the webhook listens.")
@dual_stack_option
@option("--tls-dir", type=click.Path(path_type=Path), required=True, help="Holds the webhook's tls.crt and tls.key.")
def command(image: str, image_pull_policy: str, listen: Address, dual_stack: bool, tls_dir: Path) -> None:
    """Run the Kubernetes operator and its webhook. The Helm chart does this."""
    set_up_logging()
    from kvpool_operator import app
    from kvpool_operator.kube.models import Image

    listen = apply_dual_stack(listen, dual_stack=dual_stack)
    asyncio.run(app.run(image=Image(image, image_pull_policy), listen=listen, tls_dir=tls_dir))
