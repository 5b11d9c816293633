"""`kvpool operator`."""

import asyncio
from pathlib import Path

import click

from kvpool_cli.commands.options import address, admin_option, apply_dual_stack, dual_stack_option, option
from kvpool_common.address import Address
from kvpool_common.process import set_up_logging


@click.command("operator")
@option("--image", required=True, help="The image that metaservers and sidecars run: the operator's own.")
@option("--image-pull-policy", type=click.Choice(["IfNotPresent", "Always", "Never"]), default="IfNotPresent")
@option("--listen", type=address, default="127.0.0.1:9443", metavar="HOST:PORT", help="Where the webhook listens.")
@admin_option
@dual_stack_option
@option("--tls-dir", type=click.Path(path_type=Path), required=True, help="Holds the webhook's tls.crt and tls.key.")
@option("--namespaces", help="The namespaces to serve, separated by commas. By default all.")
@option("--lease-namespace", default="kvpool-system", help="Holds the Lease by which replicas choose who reconciles.")
def command(
    image: str,
    image_pull_policy: str,
    listen: Address,
    admin: Address,
    dual_stack: bool,
    tls_dir: Path,
    namespaces: str | None,
    lease_namespace: str,
) -> None:
    """Run the Kubernetes operator and its webhook. The Helm chart does this."""
    set_up_logging()
    from kvpool_operator import app
    from kvpool_operator.kube.models import Image

    asyncio.run(
        app.run(
            image=Image(image, image_pull_policy),
            listen=apply_dual_stack(listen, dual_stack=dual_stack),
            admin=apply_dual_stack(admin, dual_stack=dual_stack),
            tls_dir=tls_dir,
            namespaces=(namespaces or "").replace(",", " ").split(),
            lease_namespace=lease_namespace,
        )
    )
