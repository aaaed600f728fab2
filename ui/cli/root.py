"""The `triode` command: the table of its subcommands, and the handling of their errors."""

from importlib import import_module
from typing import Any

import click

from triode.pipeline.errors import explained, first_cause
from triode.ui.cli.options import agent_options, worktree_option
from triode.ui.cli.prompt_group import PromptGroup
from triode.ui.text import printable
from triode.version import __version__

# Every command, with its module in `commands/` and its name there. A module is imported only when
# one of its commands is run, since imports are most of the start-up time.
_COMMANDS = {
    "acp": ("stdio_servers", "acp"),
    "app": ("app", "command"),
    "app-server": ("app_server", "command"),
    "apply": ("apply", "command"),
    "batch": ("batch", "command"),
    "completion": ("help", "completion"),
    "daemon": ("daemon", "command"),
    "doctor": ("doctor", "command"),
    "exec": ("exec", "command"),
    "executor": ("executor", "command"),
    "execpolicy": ("execpolicy", "command"),
    "fork": ("interactive", "fork"),
    "help": ("help", "show_help"),
    "import": ("importing", "command"),
    "login": ("login", "login"),
    "logout": ("login", "logout"),
    "mcp": ("mcp", "command"),
    "mcp-server": ("stdio_servers", "mcp_server"),
    "models": ("models", "command"),
    "plugin": ("plugin", "command"),
    "redo": ("undo", "redo"),
    "report": ("report", "command"),
    "resume": ("interactive", "resume"),
    "review": ("exec", "review"),
    "sandbox": ("sandbox", "command"),
    "threads": ("threads", "command"),
    "trust": ("trust", "command"),
    "undo": ("undo", "undo"),
    "usage": ("usage", "command"),
    "worktree": ("worktree", "command"),
}
_ALIASES = {"e": "exec"}


class _RootGroup(PromptGroup):
    """Loads subcommands on demand, and turns what they raise into a message and an exit code."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = _ALIASES.get(cmd_name, cmd_name)
        if name not in _COMMANDS:
            return None
        module, attribute = _COMMANDS[name]
        command: click.Command = getattr(
            import_module(f"{__package__}.commands.{module}"), attribute
        )
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except KeyboardInterrupt:  # A command loads here, which is most of the start-up time.
            ctx.exit(130)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except (Exception, KeyboardInterrupt, BaseExceptionGroup) as raised:
            cause = first_cause(raised)
            if isinstance(cause, KeyboardInterrupt | click.Abort):
                ctx.exit(130)
            if not isinstance(cause, Exception):
                raise cause from None
            raise click.ClickException(printable(str(explained(cause)))) from None


@click.command()
@click.argument("prompt", required=False)
@worktree_option
@agent_options
def interactive(prompt: str | None) -> None:
    """Open the interactive agent."""
    from triode.ui.cli.commands.interactive import run_interactive
    from triode.ui.opening import Opening

    run_interactive(Opening(), prompt)


@click.group(
    cls=_RootGroup,
    default=interactive,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@worktree_option
@agent_options
@click.version_option(__version__, "-V", "--version", message="triode %(version)s")
def triode() -> None:
    """A coding agent for the terminal. With no command, it opens the interactive agent."""
