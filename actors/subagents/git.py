"""Git for reviews. It runs in the sandbox, since agents can edit what it reads."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from triode.actors.sandbox import Sandboxes
from triode.actors.sandbox.program import Program
from triode.actors.system.git import OFFLINE, REPOSITORY_VARIABLES, GitError, plain_git
from triode.pipeline.config.choices import SandboxMode
from triode.pipeline.config.schema import Network, WorkspaceWrite
from triode.pipeline.config.settings import Settings
from triode.pipeline.paths import relative
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol.commands import TIMED_OUT, CommandExec, CommandOutput

_OPTIONS = ("--no-pager", "--no-optional-locks", "-c", "core.quotePath=false")
_ENV = {**OFFLINE, "NO_FILTER": "", **dict.fromkeys(REPOSITORY_VARIABLES)}
_MAX_OUTPUT_BYTES = 2**22
_MAX_SECONDS = 600


class SandboxedGit(Struct, frozen=True):
    sandboxes: Sandboxes
    settings: Settings
    options: tuple[str, ...]

    async def __call__(self, *arguments: str | Path, otherwise: str | None = None) -> str:
        """Its output. A failure raises, unless `otherwise` gives the result for one."""
        request = CommandExec(
            command=(*self.options, *map(str, arguments)),
            env=_ENV,
            timeout_ms=_MAX_SECONDS * 1000,
            output_bytes_cap=_MAX_OUTPUT_BYTES,
        )
        result = await Program(request, _unstreamed).run(self.sandboxes, self.settings)
        if not result.exit_code:
            return result.stdout
        if result.exit_code == TIMED_OUT:
            raise GitError.of(arguments[0], f"it took over {_MAX_SECONDS} seconds")
        if otherwise is None:
            raise GitError.of(arguments[0], result.stderr)
        return otherwise

    async def lines(self, *arguments: str | Path) -> list[str]:
        return (await self(*arguments)).split("\n")[:-1]

    async def commit(self, name: str) -> str:
        """The id of the commit that a name stands for; empty if there is none."""
        asked = ("rev-parse", "-q", "--verify", "--end-of-options", f"{name}^{{commit}}")
        return (await self(*asked, otherwise="")).strip()

    async def empty_tree(self) -> str:
        return (await self("hash-object", "-t", "tree", "/dev/null")).strip()

    def using(self, *options: str | Path) -> "SandboxedGit":
        return replace(self, options=(*self.options, *map(str, options)))

    async def without_filters(self) -> "SandboxedGit":
        """Reading a changed file would otherwise run the filter that the repository names."""
        keys = await self("config", "-z", "--name-only", "--get-regexp", r"^filter\.", otherwise="")
        return self.using(*(f"--config-env={k}=NO_FILTER" for k in keys.split("\0") if k))


def sandboxed_git(
    sandboxes: Sandboxes, settings: Settings, folder: Path, mode: SandboxMode
) -> SandboxedGit:
    """It runs in `folder`, and can write nowhere else."""
    git = plain_git(settings, folder)
    config = replace(
        settings.config,
        sandbox_mode=mode,
        sandbox_workspace_write=WorkspaceWrite(),
        network=Network(),
    )
    there = replace(settings, caller=replace(settings.caller, cwd=folder), config=config)
    return SandboxedGit(sandboxes, there, (git.program, *git.options, *_OPTIONS))


def hidden_in(root: Path, permissions: Permissions) -> list[str]:
    """What the sandbox hides of a repository, from its root."""
    inside = (path for path in permissions.hidden if root in path.parents)
    return [relative(path, root) for path in inside]


async def _unstreamed(output: CommandOutput) -> None:
    """Nothing is streamed unless the request asks for it."""
