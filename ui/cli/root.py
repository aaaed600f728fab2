"""`triode` itself: the interactive agent, or one of the commands beside it."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import click

from triode.pipeline.errors import explained, first_cause
from triode.ui.cli import commands
from triode.ui.cli.options import agent_options
from triode.ui.text import printable
from triode.version import __version__

# MERGED ui/cli/group: A command group whose first argument may be a prompt instead of a subcommand.
_DEFAULT = "\0default"  # No argument can spell it.


class _Nameless(click.Context):
    @property
    def command_path(self) -> str:
        return super().command_path.rstrip()


class PromptGroup(click.Group):
    def __init__(self, *, default: click.Command, **kwargs: Any) -> None:
        super().__init__(subcommand_metavar="[PROMPT | COMMAND ...]", **kwargs)
        self._default = default
        default.context_class = _Nameless

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, rest, given = self.make_parser(ctx).parse_args(list(args))
        may_name_command = rest and "--" not in args[: len(args) - len(rest)]
        asks_about_group = ctx.resilient_parsing or any(option.is_eager for option in given)
        if asks_about_group or (may_name_command and self.get_command(ctx, rest[0])):
            return super().parse_args(ctx, args)
        if may_name_command:
            self._refuse_mistakes(ctx, *rest)
        return super().parse_args(ctx, [_DEFAULT, *args])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] == _DEFAULT:
            return "", self._default, args[1:]
        return super().resolve_command(ctx, args)

    def _refuse_mistakes(self, ctx: click.Context, first: str, *others: str) -> None:
        """A mistyped command must not reach the model, nor a part of an unquoted prompt."""
        unknown = f"There is no command {first!r}."
        if meant := _misspelt(first, self.list_commands(ctx)):
            ctx.fail(f"{unknown} Did you mean {meant!r}? To send it as a prompt, put -- before it.")
        _, more_words, _ = self.make_parser(ctx).parse_args(list(others))
        if more_words:
            ctx.fail(f"{unknown} A prompt goes in quotes.")


def _misspelt(word: str, names: list[str]) -> str | None:
    """The name with a letter wrong or with letters swapped. `hello` is too far from `help`."""
    if " " in word or not word.islower():
        return None
    from difflib import get_close_matches

    swapped = [name for name in names if sorted(name) == sorted(word)]
    return next(iter(swapped or get_close_matches(word, names, cutoff=0.8)), None)


# MERGED ui/cli/root: `triode` itself: the interactive agent, or one of the commands beside it.
_ALIASES = {"e": "exec"}


class _Root(PromptGroup):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name.replace("_", "-") for module in iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = _ALIASES.get(cmd_name, cmd_name)
        if name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(
            f"{commands.__name__}.{name.replace('-', '_')}"
        ).command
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
@agent_options
def interactive(prompt: str | None) -> None:
    """Open the interactive agent."""
    from triode.ui.cli.interactive import run_interactive
    from triode.ui.opening import Opening

    run_interactive(Opening(), prompt)


@click.group(
    cls=_Root,
    default=interactive,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@agent_options
@click.version_option(__version__, "-V", "--version", message="triode %(version)s")
def triode() -> None:
    """A coding agent for the terminal. With no command, it opens the interactive agent."""
