"""Begins a thread with the facts about its project that a model would spend its first steps on.

They are sent once, after the standing context, so they change nothing that a provider has cached.
"""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import accumulate, islice
from pathlib import Path

from msgspec.structs import replace

from triode.actors.extensions.base import ActiveTurn, Extension
from triode.actors.system.files import private_folder, read_text, replace_file, resolved
from triode.actors.system.git import plain_git
from triode.actors.system.project_root import marked_root, original_of
from triode.actors.system.refs import read_ref
from triode.actors.tools.tool import Call, Tool, ToolOutput
from triode.actors.transcript_writer import Journal
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Message
from triode.pipeline.paths import is_powershell
from triode.pipeline.prompt.notes import note
from triode.pipeline.protocol.items import CommandExecution
from triode.pipeline.redaction import Redactor
from triode.pipeline.testing import only_runs_tests
from triode.pipeline.transcript.state import ThreadState
from triode.pipeline.turn_config import TurnConfig

_MAX_ENTRIES, _MAX_LAYOUT_BYTES, _MAX_COMMAND_CHARACTERS = 1000, 160, 80
# With a larger index, of about 20,000 files, `git status` would hold up the first request.
_MAX_INDEX_BYTES = 2 * 2**20
_UNINFORMATIVE = r"\..*|node_modules|__pycache__|.*\.(egg-info|lock)|(LICEN|COPYING).*"
_NODE_MANAGERS = {"pnpm-lock.yaml": "pnpm", "yarn.lock": "yarn", "bun.lock": "bun"}
# A file, what it must hold, and the command that then runs the tests. The first that fits is used.
_TEST_COMMANDS = (
    ("package.json", r'"test": *"(?!echo)', "{node} test"),
    ("Cargo.toml", "", "cargo test"),
    ("go.mod", "", "go test ./..."),
    ("gradlew", "", "./gradlew test"),
    ("pom.xml", "", "mvn test"),
    ("manage.py", "django", "{python} manage.py test"),
    *((name, "", "{python} -m pytest") for name in ("pytest.ini", "conftest.py")),
    *(
        (name, "pytest", "{python} -m pytest")
        for name in ("pyproject.toml", "setup.cfg", "tox.ini")
    ),
    ("scripts/test", "", "scripts/test"),
    ("Makefile", r"(?m)^test:", "make test"),
)


class ProjectFacts(Extension):
    _config: TurnConfig

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def begin_turn(self, turn: ActiveTurn) -> None:
        self._config = turn.config

    async def before_step(self) -> Sequence[Message]:
        if self._config.remote or not wants_facts(self._journal.state):
            return ()
        return await project_facts(self._config, self._journal.redactor)

    async def after_call(
        self, call: Call, tool: Tool, arguments: object, output: ToolOutput
    ) -> ToolOutput:
        """Remembers a test command that passed, for the project's later threads."""
        item = None if call.config.remote else output.item
        if isinstance(item, CommandExecution) and item.exit_code == 0 and item.cwd == str(call.cwd):
            script = item.command_actions[0].command.strip().removesuffix(" 2>&1")
            # Later prompts hold the script, so it must be one short, plain command.
            is_short = len(script) <= _MAX_COMMAND_CHARACTERS
            if is_short and only_runs_tests(script) and (file := _command_file(call.config)):
                with suppress(OSError):
                    private_folder(file.parent)
                    replace_file(file, call.journal.redactor.redact(script).encode(), sync=False)
        return output


def wants_facts(state: ThreadState) -> bool:
    is_new = all(isinstance(item, Message) and item.topic for item in state.history)
    return is_new and not state.latest_by_topic.keys() & {"project", "summary"}


async def project_facts(config: TurnConfig, redactor: Redactor) -> Sequence[Message]:
    if config.target.facts.small:
        return ()
    text = "\n".join(filter(None, [await _git_state(config), _layout(config), *_tools(config)]))
    return [note("project", redactor.redact(text))] if text else ()


async def _git_state(config: TurnConfig) -> str:
    folders = config.permissions.git_folders
    head = _text(folders[0] / "HEAD", config).strip() if folders else ""
    if not head:
        return ""
    head = read_ref(folders[0], "HEAD")  # With a reftable, the file holds only a placeholder.
    branch = head.removeprefix("ref: refs/heads/")
    state = f"git: branch {branch[:60]}" if branch != head else "git: no branch"
    # `git status` would run a filter that the repository's own settings name.
    files = (folder / name for folder in folders for name in ("config", "config.worktree"))
    with suppress(OSError, TriodeError):
        is_safe = not any(re.search("(?i)filter|include", read_text(file) or "") for file in files)
        if is_safe and (folders[0] / "index").stat().st_size <= _MAX_INDEX_BYTES:
            git = plain_git(config.settings, marked_root(config.cwd, [".git"]) or config.cwd)
            git = replace(git.with_env(GIT_DIR=folders[0]), seconds=2)
            if sys.platform == "win32":  # Git for Windows has this in settings that are not read.
                git = git.configured("core.autocrlf=true")
            options = ("--porcelain", "--untracked-files=no", "--ignore-submodules")
            count = (await git("--no-optional-locks", "status", *options)).count(b"\n")
            return f"{state}, {count or 'no'} tracked file{'s' * (count != 1)} changed"
    return state


def _layout(config: TurnConfig) -> str:
    """The names in the working folder, with folders first."""
    names = []
    with suppress(OSError), os.scandir(workspace := config.permissions.workspace) as entries:
        for entry in islice(entries, _MAX_ENTRIES):
            if entry.name.isprintable() and not re.fullmatch(_UNINFORMATIVE, entry.name):
                names.append((not entry.is_dir(), entry.name))
    readable = (each for each in sorted(names) if config.permissions.can_read(workspace / each[1]))
    words = [shlex.quote(name) + "/" * (not is_file) for is_file, name in readable]
    sizes = accumulate(len(word.encode()) + 1 for word in words)
    shown = words[: sum(size <= _MAX_LAYOUT_BYTES for size in sizes)]
    return " ".join(["files:", *shown, *["..."] * (shown != words)]) if words else ""


def _tools(config: TurnConfig) -> Iterator[str]:
    """The project's environment, and how its tests are run."""
    cwd = config.cwd
    venv = next((name for name in (".venv", "venv") if (cwd / name / "pyvenv.cfg").exists()), None)
    python = f"{venv}/bin/python" if venv else "python3"
    if sys.platform == "win32":
        python = f"{venv}/Scripts/python" if venv else "python"
    node = next((name for lock, name in _NODE_MANAGERS.items() if (cwd / lock).exists()), "npm")
    has_rg = shutil.which("rg", path=config.settings.caller.env.get("PATH"))
    yield f"search with: {'rg' if has_rg else 'sls' if is_powershell(config.shell) else 'grep'}"
    if venv:
        yield f"python: {python}"
    elif (cwd / "uv.lock").exists():
        yield f"python: {(python := 'uv run python')}"
    if (cwd / "package.json").exists():
        yield f"node: {node}{'' if (cwd / 'node_modules').exists() else ', nothing installed'}"
    with suppress(TriodeError):
        if (file := _command_file(config)) and (passed := read_text(file)):
            yield f"tests last passed with: {passed}"
            return
    for name, content, command in _TEST_COMMANDS:
        if (cwd / name).is_file() and re.search(content, _text(cwd / name, config)):
            yield f"tests, probably: {command.format(python=python, node=node)}"
            return


def _command_file(config: TurnConfig) -> Path | None:
    """None in a copy of a project, so that one run of a batch tells the next nothing."""
    settings = config.settings
    if original_of(settings.project_root or config.cwd, settings):
        return None
    name = sha256(os.fsencode(config.permissions.workspace)).hexdigest()[:16]
    return settings.caller.home / "test-commands" / name


def _text(path: Path, config: TurnConfig) -> str:
    with suppress(TriodeError):
        if config.permissions.can_read(resolved(path)):
            return read_text(path) or ""
    return ""
