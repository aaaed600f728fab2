"""`triode help` and `triode completion`."""

import click
from click.shell_completion import get_completion_class


@click.command("help")
@click.argument("words", nargs=-1, metavar="[COMMAND]...")
@click.pass_context
def show_help(context: click.Context, words: tuple[str, ...]) -> None:
    """Show the help of a command."""
    context = context.find_root()
    for word in words:
        group = context.command
        found = group.get_command(context, word) if isinstance(group, click.Group) else None
        if found is None:
            raise click.UsageError(f"There is no command {word!r}.", context)
        context = click.Context(found, context, word)
    click.echo(context.get_help())


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's script for Tab completion.

    \b
    In ~/.bashrc:                    eval "$(triode completion bash)"
    In ~/.zshrc, after compinit:     eval "$(triode completion zsh)"
    In ~/.config/fish/config.fish:   triode completion fish | source
    """
    script = get_completion_class(shell)
    assert script
    click.echo(script(context.find_root().command, {}, "triode", "_TRIODE_COMPLETE").source())
