"""The arguments of `resume` and `fork`, in the terminal and under `exec`."""

from typing import Literal

import click

from triode.actors.encoding import typed_text
from triode.ui.cli.options import flag, flags, together
from triode.ui.opening import Opening

thread_and_prompt = together(
    click.argument("arguments", nargs=-1, metavar="[ID|NAME] [PROMPT]"),
    flag("--last", is_flag=True, help="This folder's latest thread."),
    flag("--all", is_flag=True, help="Count the threads of every folder."),
)


def reopening(
    action: Literal["resume", "fork"], arguments: tuple[str, ...]
) -> tuple[Opening, str | None]:
    """With the prompt, if there is one."""
    given, words = flags(), list(map(typed_text, arguments))
    thread = words.pop(0) if words and "last" not in given else None
    if len(words) > 1:
        raise click.UsageError("Give the prompt as one argument, in quotes.")
    opening = Opening(action, thread, "last" in given, "all" in given, moves="cd" in given)
    return opening, words[0] if words else None
