"""The flags and arguments that commands share. A flag may come before or after the command."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import click

from triode.actors.system.interpreter import typed_text
from triode.pipeline.config.choices import ApprovalPolicy, LocalProvider, SandboxMode
from triode.ui.opening import Opening

Function = TypeVar("Function", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_POSITIVE = click.FloatRange(min=0, min_open=True)


def flag(*names: str, adds_up: bool = True, **attributes: Any) -> Decorator:
    """An option whose value is kept for the whole command line. See `flags`.

    Unless it `adds_up`, the values after a subcommand replace those before it.
    """

    def keep(ctx: click.Context, option: click.Parameter, value: Any) -> None:
        kept = ctx.meta.setdefault(__name__, {})
        if value not in (None, False, ()):
            is_added = option.multiple and adds_up
            kept[option.name] = (*kept.get(option.name, ()), *value) if is_added else value

    return click.option(*names, expose_value=False, callback=keep, **attributes)


def flags() -> dict[str, Any]:
    """The values of the `flag` options that were given anywhere on the command line."""
    return dict(click.get_current_context().meta.get(__name__, {}))


def together(*decorators: Decorator) -> Callable[[Function], Function]:
    """Combines several decorators into one."""

    def decorate(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


config_options = together(
    flag("-c", "--config", multiple=True, metavar="KEY=VALUE", help="Override a setting."),
    flag("-p", "--profile", metavar="NAME", help="Add the settings of this profile."),
    flag("-C", "--cd", type=click.Path(path_type=Path), metavar="DIR", help="Work in this folder."),
    flag("--enable", multiple=True, hidden=True),
    flag("--disable", multiple=True, hidden=True),
    flag("--ignore-user-config", is_flag=True, help="Skip your own config.toml."),
    flag("--strict-config", is_flag=True, help="Fail on an unknown setting."),
)
sandbox_options = together(
    flag(
        "-s",
        "--sandbox",
        "sandbox_mode",
        type=click.Choice(get_args(SandboxMode)),
        help="What commands may write.",
    ),
    flag("--add-dir", type=_FOLDER, multiple=True, metavar="DIR", help="Also allow writes here."),
)
model_options = together(
    flag(
        "-m",
        "--model",
        "models",
        multiple=True,
        adds_up=False,
        metavar="NAME",
        help="The model; for --oss, also a GGUF file or a repository.",
    ),
    flag("--oss", is_flag=True, help="Use a local model, with no key."),
    flag(
        "--local-provider",
        type=click.Choice(get_args(LocalProvider)),
        help="Which local server; implies --oss.",
    ),
)
_behaviour_options = together(
    flag(
        "-a",
        "--ask-for-approval",
        "approval_policy",
        type=click.Choice(get_args(ApprovalPolicy)),
        help="When to ask for approval.",
    ),
    flag("--plan", is_flag=True, help="Start in plan mode, which changes nothing."),
    flag("--approve-for-me", is_flag=True, help="Let the model review requests for approval."),
    flag(
        "--dangerously-bypass-approvals-and-sandbox",
        "--yolo",
        "bypass",
        is_flag=True,
        help="No sandbox, and no questions.",
    ),
    flag(
        "--dangerously-bypass-hook-trust",
        "bypass_hook_trust",
        is_flag=True,
        help="Run hooks that you have not approved.",
    ),
    flag("--trust", is_flag=True, help="Trust this folder, as `triode trust` does."),
    flag("--ignore-rules", is_flag=True, help="Skip your own and the project's command rules."),
    flag(
        "--max-steps",
        type=click.IntRange(min=1),
        metavar="N",
        help="The most requests in a turn (500).",
    ),
    flag(
        "--max-tokens",
        type=click.IntRange(min=1),
        metavar="N",
        help="The most tokens in a turn, in and out.",
    ),
    flag("--max-cost", type=_POSITIVE, metavar="DOLLARS", help="The most that a turn may cost."),
    flag("--max-time", type=_POSITIVE, metavar="SECONDS", help="The longest that a turn may take."),
    flag("--trace", is_flag=True, help="Keep raw requests and responses, without keys."),
)
# For a command that is itself a server, and gets its prompts from clients.
serving_options = together(
    model_options,
    flag(
        "--env",
        "environment",
        metavar="NAME",
        help="Run commands and edits in this environment, or at ssh://HOST/FOLDER.",
    ),
    sandbox_options,
    _behaviour_options,
    config_options,
)
agent_options = together(
    flag(
        "-i",
        "--image",
        multiple=True,
        type=click.Path(),
        metavar="FILE",
        help="Attach an image to the prompt.",
    ),
    serving_options,
    flag("--remote", metavar="ADDRESS", help="Use the app server at unix://, ws:// or wss://."),
    flag("--remote-auth-token-env", metavar="NAME", help="The variable that holds its token."),
    flag("--no-daemon", is_flag=True, help="Run in this process, even if a daemon is running."),
)
worktree_option = flag("--worktree", is_flag=True, help="Work in a new worktree, on a new branch.")


# The arguments of `resume` and `fork`, in the terminal and under `exec`.
thread_and_prompt = together(
    click.argument("arguments", nargs=-1, metavar="[ID|NAME] [PROMPT]"),
    flag("--last", is_flag=True, help="This folder's latest thread."),
    flag("--all", is_flag=True, help="Count the threads of every folder."),
)


def reopening(
    action: Literal["resume", "fork"], arguments: tuple[str, ...]
) -> tuple[Opening, str | None]:
    """Reads the arguments of `resume` or `fork` as the thread to open and an optional prompt."""
    given, words = flags(), list(map(typed_text, arguments))
    thread = words.pop(0) if words and "last" not in given else None
    if len(words) > 1:
        raise click.UsageError("Give the prompt as one argument, in quotes.")
    opening = Opening(action, thread, "last" in given, "all" in given, moves="cd" in given)
    return opening, words[0] if words else None
