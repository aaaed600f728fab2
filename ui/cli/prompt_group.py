"""A command group whose first argument may be a prompt instead of a subcommand."""

from typing import Any

import click

_DEFAULT = "\0default"  # An argument cannot hold NUL, so no user can type this name.


class _DefaultCommandContext(click.Context):
    """Keeps the default command's empty name from leaving a space in usage messages."""

    @property
    def command_path(self) -> str:
        return super().command_path.rstrip()


class PromptGroup(click.Group):
    """Runs its `default` command unless the first argument names a subcommand."""

    def __init__(self, *, default: click.Command, **kwargs: Any) -> None:
        super().__init__(subcommand_metavar="[PROMPT | COMMAND ...]", **kwargs)
        self._default = default
        default.context_class = _DefaultCommandContext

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
    """Finds the name that `word` is a typo for. `hello` is too far from `help` to count."""
    if " " in word or not word.islower():
        return None
    from difflib import get_close_matches

    swapped = [name for name in names if sorted(name) == sorted(word)]
    return next(iter(swapped or get_close_matches(word, names, cutoff=0.8)), None)
