"""`triode exec`: one turn, with no terminal interface. `triode review` is `exec review`."""

import os
import sys
from pathlib import Path
from typing import Any

import click
import trio
from msgspec.structs import replace

from triode.actors.config.load import load_settings
from triode.actors.system.files import read_text
from triode.actors.system.interpreter import typed_text
from triode.actors.system.project_root import marked_root
from triode.actors.system.streams import StandardInput, StandardOutput
from triode.pipeline.config.environments import is_over_ssh
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import parse_json
from triode.pipeline.protocol import extensions
from triode.pipeline.worktrees import MAX_ATTEMPTS
from triode.ui.cli.caller import attached_images, current_caller
from triode.ui.cli.options import (
    agent_options,
    flag,
    flags,
    reopening,
    thread_and_prompt,
    together,
    worktree_option,
)
from triode.ui.cli.piped import read_prompt
from triode.ui.cli.prompt_group import PromptGroup
from triode.ui.exec.events import JsonEvents
from triode.ui.exec.progress import PlainProgress
from triode.ui.exec.run import (
    NO_PROMPT,
    AnswerFile,
    ExecTask,
    ExecView,
    ReviewOutput,
    RunnerLog,
    run_task,
)
from triode.ui.opening import Opening

_PRIORITIES = ("P0", "P1", "P2", "P3")
_FILE = click.Path(dir_okay=False, path_type=Path)
exec_options = together(
    flag("--json", "--experimental-json", "json", is_flag=True, help="Print events as JSON Lines."),
    flag("-o", "--output-last-message", type=_FILE, help="Also write the answer to this file."),
    flag("--output-schema", type=_FILE, help="A JSON Schema that the answer must match."),
    flag("--until", metavar="CHECK", type=typed_text, help="Go on until this command passes."),
    worktree_option,
    flag(
        "--best-of",
        type=click.IntRange(1, MAX_ATTEMPTS),
        metavar="N",
        help="Try N times with each -m, in parallel worktrees, and merge the best.",
    ),
    flag(
        "--choose", is_flag=True, help="With --best-of: compare the results, and choose yourself."
    ),
    flag("--keep-jobs", is_flag=True, help="After the answer, stay while background jobs run."),
    flag("--no-stdin", is_flag=True, help="Do not read standard input."),
    flag("--ephemeral", is_flag=True, help="Store no thread: no resume, and no undo."),
    flag("--skip-git-repo-check", is_flag=True, help="Also run outside a git repository."),
    flag("--color", type=click.Choice(["auto", "always", "never"]), help="Colour the progress."),
    flag("--thread-source", hidden=True),
    agent_options,
)


@click.command()
@click.argument("prompt", required=False, type=typed_text)
@exec_options
def start(prompt: str | None) -> None:
    """Run one turn in a new thread."""
    _run(Opening(), prompt)


@click.group(cls=PromptGroup, default=start)
@exec_options
def command() -> None:
    """Run one task without the terminal interface.

    The prompt is PROMPT, standard input, or both. Progress goes to standard error and the answer
    to standard output. Exit codes: 0 done, 1 failed, 2 usage, 3 stopped by a limit, 130 and 143
    for signals.
    """


@command.command()
@thread_and_prompt
@exec_options
def resume(arguments: tuple[str, ...]) -> None:
    """Go on with a stored thread."""
    _run(*reopening("resume", arguments))


@command.command()
@thread_and_prompt
@exec_options
def fork(arguments: tuple[str, ...]) -> None:
    """Go on in a copy of a stored thread."""
    _run(*reopening("fork", arguments))


@command.command()
@click.argument("prompt", required=False, type=typed_text)
@click.option("--uncommitted", is_flag=True, help="Staged, unstaged and new files (the default).")
@click.option("--base", metavar="BRANCH", help="All since this branch and HEAD parted.")
@click.option("--commit", metavar="SHA", help="One commit.")
@click.option("--title", help="With --commit: its title.")
@flag(
    "--fail-on",
    type=click.Choice(_PRIORITIES, case_sensitive=False),
    help="Exit with 4 if a finding is this urgent, or more.",
)
@flag(
    "--format",
    multiple=True,
    metavar="FORMAT[=FILE]",
    help="Print the findings, or write them to FILE: text, markdown, json, sarif or github.",
)
@exec_options
def review(
    prompt: str | None, uncommitted: bool, base: str | None, commit: str | None, title: str | None
) -> None:
    """Review a change, and list the findings by priority.

    With PROMPT, it reviews what that describes.
    """
    targets: list[extensions.ReviewTarget | None] = [
        extensions.UncommittedChanges() if uncommitted else None,
        None if base is None else extensions.BaseBranch(base),
        None if commit is None else extensions.Commit(commit, title),
        None if prompt is None else extensions.Custom(prompt),
    ]
    named = [target for target in targets if target is not None]
    if len(named) > 1:
        raise click.UsageError("Give only one of --uncommitted, --base, --commit and PROMPT.")
    if title and not commit:
        raise click.UsageError("--title goes with --commit.")
    if flags().keys() & {"output_schema", "image", "until"}:
        raise click.UsageError("A review takes no image, schema or check; --json has its findings.")
    _run(Opening(), prompt, named[0] if named else extensions.UncommittedChanges())


def _run(
    opening: Opening, prompt: str | None, target: extensions.ReviewTarget | None = None
) -> None:
    given, is_new = flags(), opening.action == "start"
    if not (is_new or opening.thread or opening.last):
        raise click.UsageError("Give a thread's id or name, or --last.")
    if opening.action == "resume" and "ephemeral" in given:
        raise click.UsageError("A resumed thread is stored; use `exec fork --ephemeral` instead.")
    if (until := given.get("until")) is not None and not until.strip():
        raise click.UsageError("--until needs a command, as in --until 'pytest -q'.")
    models = _attempts(given, is_plain=is_new and target is None)
    view = _view(given)
    reads_by_default = target is None and not os.isatty(0)  # A review needs an explicit `-`.
    piped = (
        sys.stdin is not None and "no_stdin" not in given and (prompt == "-" or reads_by_default)
    )
    stdout, log = StandardOutput(1), StandardOutput(2)
    stderr = RunnerLog(log) if os.getenv("GITHUB_ACTIONS") else log

    async def prepare() -> ExecTask:
        caller = current_caller()
        caller = replace(caller, overrides={"headless": True} | caller.overrides)
        if is_new and "skip_git_repo_check" not in given and not caller.is_remote:
            _require_repository(caller)
        schema = _read_schema(given["output_schema"]) if "output_schema" in given else None
        answer_file = AnswerFile(path) if (path := given.get("output_last_message")) else None
        text = await read_prompt(prompt, StandardInput() if piped else None, stderr, caller)
        text = text or (f"Make this check pass: {until}" if until else "")
        if is_new and not (text or target):
            raise TriodeError(NO_PROMPT)
        images = tuple(attached_images())
        reviewed = extensions.Custom(text) if isinstance(target, extensions.Custom) else target
        return ExecTask(
            caller,
            text,
            images,
            schema,
            opening._replace(worktree=text) if "worktree" in given else opening,
            "ephemeral" in given,
            answer_file,
            reviewed,
            until,
            models,
            merges_best=not given.keys() & {"choose", "worktree"},
            answers=StandardInput() if "choose" in given and os.isatty(0) else None,
            review_output=_review_output(given) if target else ReviewOutput(),
            keeps_jobs="keep_jobs" in given,
        )

    sys.exit(trio.run(run_task, prepare, view, stdout, stderr))


def _attempts(given: dict[str, Any], is_plain: bool) -> tuple[str | None, ...]:
    """The model of each attempt, if the flags ask for several."""
    named = given.get("models", (None,))
    if "best_of" not in given and len(named) == 1:
        if "choose" in given:
            raise click.UsageError("--choose goes with --best-of, or with several -m.")
        return ()
    if not is_plain or "ephemeral" in given:
        raise click.UsageError(
            "--best-of and several -m start new threads, and store them. "
            "They do not go with resume, fork, review or --ephemeral."
        )
    if len(models := tuple(named) * given.get("best_of", 1)) > MAX_ATTEMPTS:
        raise click.UsageError(f"That makes {len(models)} attempts; the most is {MAX_ATTEMPTS}.")
    return tuple(models)


def _review_output(given: dict[str, Any]) -> ReviewOutput:
    from triode.ui.exec.findings import FORMATS

    printed, files = [], []
    for name, to_file, path in (value.partition("=") for value in given.get("format", ())):
        if name not in FORMATS:
            raise click.UsageError(
                f"There is no format {name!r}. Choose from {', '.join(FORMATS)}."
            )
        if not to_file:
            printed.append(name)
        elif os.path.isdir(path or "."):
            raise click.UsageError(f"--format {name}={path} must name a file, not a folder.")
        else:
            files.append((name, AnswerFile(Path(path))))
    if len(printed) + ("json" in given) > 1:
        raise click.UsageError(
            "Standard output takes one format, or --json. Write others with --format FORMAT=FILE."
        )
    fail_on = _PRIORITIES.index(given["fail_on"]) if "fail_on" in given else None
    return ReviewOutput(printed[0] if printed else "text", tuple(files), fail_on)


def _view(given: dict[str, Any]) -> ExecView:
    if "json" in given:
        return JsonEvents()
    colour = given.get("color", "auto")
    supported = os.isatty(2) and not os.getenv("NO_COLOR")
    coloured = supported if colour == "auto" else colour == "always"
    return PlainProgress(coloured, answer_to_terminal=os.isatty(1))


def _require_repository(caller: Caller) -> None:
    if marked_root(caller.cwd, [".git"]):
        return
    if "bypass" in flags() or is_over_ssh((settings := load_settings(caller)).config):
        return
    if settings.trust != "trusted":
        raise TriodeError(
            f"{caller.cwd} is neither in a git repository nor trusted. "
            "Pass --skip-git-repo-check to run there anyway."
        )


def _read_schema(path: Path) -> dict[str, Any]:
    # Not `read_text`, which refuses the pipe of a `<(...)`.
    text = path.read_text("utf-8-sig") if path.is_fifo() else read_text(path)
    if text is None:
        raise TriodeError(f"the output schema {path} does not exist")
    return parse_json(text, dict[str, Any], f"the output schema {path} is not a JSON object")
