"""The `kvpool` command. A mistake of the user's ends in one line, never in a traceback."""

import pkgutil
import sys

import click

from kvpool_common.errors import StartupError

# Loaded on demand: each brings heavy imports that the others do not need.
_COMMANDS = {
    "metaserver": "kvpool_cli.commands.daemons:metaserver",
    "sidecar": "kvpool_cli.commands.daemons:sidecar",
    "operator": "kvpool_cli.commands.operator:command",
    "replay": "kvpool_cli.commands.replay:replay",
    "simulate": "kvpool_cli.commands.replay:simulate",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return pkgutil.resolve_name(_COMMANDS[cmd_name]) if cmd_name in _COMMANDS else None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="kvpool", message="kvpool %(version)s")
def _kvpool() -> None:
    """One shared KV cache for a fleet of vLLM pods."""


def main() -> None:
    try:
        sys.exit(_kvpool(prog_name="kvpool", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        click.echo(f"kvpool: {' '.join(error.format_message().split())}", err=True)
        sys.exit(error.exit_code)
    except StartupError as error:
        sys.exit(f"kvpool: {error}")
    except click.Abort:
        sys.exit(130)
