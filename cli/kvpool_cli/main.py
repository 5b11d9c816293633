"""The `kvpool` command. A mistake of the user's ends in one line, never in a traceback."""

import pkgutil
import sys

import click

from kvpool_common.errors import StartupError

# In the order of `--help`. Each is the `command` of its module in `kvpool_cli.commands`.
_COMMANDS = ("metaserver", "sidecar", "operator", "replay", "simulate")


class _LazyGroup(click.Group):
    """Imports a command only when it is asked for, since each brings libraries that the others do not need."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = pkgutil.resolve_name(f"kvpool_cli.commands.{cmd_name}:command")
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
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
