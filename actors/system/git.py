"""The git that triode itself runs, set up so that no repository can name a program for it."""

import os
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.system.programs import find_programs, outside_environment
from triode.actors.system.spawn import KillPipe, run_tied
from triode.actors.system.trees import walk
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import is_within, slashed

IDENTITY = ("-c", "user.name=triode", "-c", "user.email=triode@localhost")
# For `info/attributes`: a file is stored, compared and checked out as the bytes that it is.
EXACT_BYTES = "* -text -filter -ident -working-tree-encoding !eol\n"
# For `info/exclude`: a folder that is no repository seldom has a `.gitignore`.
USUAL_EXCLUDES = "node_modules/\n__pycache__/\n.venv/\n"
# Set when triode runs from a git hook. They would aim our git at the user's repository.
REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")

FETCH_SECONDS = 1800
MAX_LISTED_FILES = 200_000

_NO_PROGRAMS = ("core.fsmonitor=false", "core.hooksPath=/dev/null")
_NO_SIDE_WORK = ("gc.auto=0", "maintenance.auto=false", "fetch.recurseSubmodules=no")
_OPTIONS = tuple(word for setting in (*_NO_PROGRAMS, *_NO_SIDE_WORK) for word in ("-c", setting))
_NO_SETTINGS = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_ATTR_NOSYSTEM": "1",
}
# Otherwise a partial clone would fetch missing objects, by a command that its config names.
OFFLINE = {"GIT_ALLOW_PROTOCOL": "none", "GIT_NO_LAZY_FETCH": "1"}
# With any other protocol, a URL can name a command.
_PROTOCOLS = "file:git:http:https:ssh"


class GitError(TriodeError):
    """Git ran and failed."""

    @classmethod
    def of(cls, command: object, errors: str, most: int = 500) -> "GitError":
        return cls(f"git {command} failed: {errors.strip()[-most:]}")


class Git(Struct, frozen=True):
    """A way to run git: call it with the arguments. Cancelling a call kills that git."""

    program: str
    folder: Path
    env: dict[str, str]
    options: tuple[str, ...] = _OPTIONS
    # Descriptors of locks, which then outlast a killed triode for as long as git does.
    locks: tuple[int, ...] = ()
    seconds: float = 300
    umask: int = -1  # By default, this process's.
    error_characters: int = 500

    async def __call__(self, *arguments: str | bytes | Path, stdin: bytes = b"") -> bytes:
        try:
            done = await run_tied(
                [self.program, *self.options, *arguments],
                self.seconds,
                stdin=stdin or subprocess.DEVNULL,
                capture_stdout=True,
                capture_stderr=True,
                cwd=self.folder,
                env=self.env | {"GIT_TERMINAL_PROMPT": "0"},
                pass_fds=self.locks,
                umask=self.umask,
            )
        except OSError as error:
            raise TriodeError(f"Cannot run git in {self.folder}: {error.strerror}.") from error
        if done.returncode:
            errors = (done.stderr or done.stdout).decode(errors="replace")
            raise GitError.of(arguments[0], errors, self.error_characters)
        return done.stdout

    def at_terminal(self, *arguments: str, seconds: float) -> None:
        """Blocks, and keeps the user's terminal, where git or ssh may ask for a password."""
        with KillPipe() as kill_pipe:
            process = subprocess.Popen(
                [self.program, *self.options, *arguments],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                errors="replace",
                cwd=self.folder,
                env=self.env,
                pass_fds=kill_pipe.passed,
            )
            with process:
                kill_pipe.tie(process.pid)
                try:
                    _, errors = process.communicate(timeout=seconds)
                except subprocess.TimeoutExpired:
                    errors = f"it took over {seconds:g} seconds"
                    process.kill()
        if process.returncode:
            raise GitError.of(arguments[0], errors)

    async def paths(self, *arguments: str) -> list[bytes]:
        return (await self(*arguments, "-z")).split(b"\0")[:-1]

    async def write_tree(self) -> str:
        return (await self("write-tree")).decode().strip()

    async def empty_tree(self) -> str:
        return (await self("hash-object", "-t", "tree", "--stdin")).decode().strip()

    async def commit_of(self, repository: Path, revision: str) -> str:
        found = await self("-C", repository, "rev-parse", "--verify", f"{revision}^{{commit}}")
        return found.decode().strip()

    async def forget(self, paths: list[bytes]) -> None:
        if paths:
            # Last first, since git closes each gap in the index by moving all that follows.
            last_first = joined(sorted(paths, reverse=True))
            await self("update-index", "--force-remove", "-z", "--stdin", stdin=last_first)

    def configured(self, setting: str) -> "Git":
        return replace(self, options=(*self.options, "-c", setting))

    def with_env(self, **env: str | Path) -> "Git":
        return replace(self, env=self.env | {name: str(value) for name, value in env.items()})

    def online(self) -> "Git":
        return replace(self, seconds=FETCH_SECONDS).with_env(GIT_ALLOW_PROTOCOL=_PROTOCOLS)


def plain_git(settings: Settings, folder: Path) -> Git:
    """For reading and writing files. It loads no settings, so an attribute can name no filter."""
    return Git(_program(settings), folder, _NO_SETTINGS | OFFLINE)


def users_git(settings: Settings, folder: Path) -> Git:
    """For listing and fetching, which need the user's credentials, ignores and safe directories."""
    env = {k: v for k, v in outside_environment(settings).items() if k not in REPOSITORY_VARIABLES}
    return Git(_program(settings), folder, env | OFFLINE)


def git_as_the_user(settings: Settings, folder: Path) -> Git:
    """For what the user asks for by name. It runs their hooks and filters, as their shell would."""
    caller = settings.caller
    env = {name: value for name, value in caller.env.items() if name not in REPOSITORY_VARIABLES}
    umask = -1 if caller.umask is None else caller.umask
    return Git(_program(settings), folder, env, options=(), umask=umask, error_characters=2**16)


def joined(items: Iterable[bytes], end: bytes = b"\0") -> bytes:
    return b"".join(item + end for item in items)


async def list_files(settings: Settings) -> tuple[str, ...]:
    """Lists a workspace's files, so that a front end can complete their names.

    It leaves out what git ignores or, outside a repository, hidden folders.
    """
    folder = settings.caller.cwd
    with suppress(TriodeError):
        git = users_git(settings, folder)
        if paths := await git.paths("ls-files", "--cached", "--others", "--exclude-standard"):
            return tuple(path.decode(errors="replace") for path in paths[:MAX_LISTED_FILES])
    found = islice(_walk(folder), MAX_LISTED_FILES)
    return await trio.to_thread.run_sync(lambda: tuple(found), abandon_on_cancel=True)


async def tracked(settings: Settings, root: Path, paths: Iterable[Path]) -> list[Path]:
    """Those of the files and folders that git tracks in the checkout, relative to its `root`."""
    below = (path for path in paths if is_within(path, root) and path != root)
    inside = [path.relative_to(root) for path in below if os.path.lexists(path)]
    if inside:
        with suppress(TriodeError):
            git = users_git(settings, root).with_env(GIT_LITERAL_PATHSPECS="1")
            files = b"\0" + (await git("ls-files", "-z", "--", *inside)).replace(b"\0", b"/\0")
            return [path for path in inside if b"\0%s/" % os.fsencode(slashed(path)) in files]
    return []


def _program(settings: Settings) -> str:
    [program] = find_programs(settings, "git")
    if program is None:
        raise TriodeError("git is not on PATH. Install git.")
    return program


def _walk(root: Path) -> Iterator[str]:
    for folder, children, names in walk(root):
        children[:] = [name for name in children if not name.startswith((".", "node_modules"))]
        for name in names:
            path = os.path.relpath(os.path.join(folder, name), root)
            yield os.fsencode(slashed(path)).decode(errors="replace")
