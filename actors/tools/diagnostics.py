"""Finds the errors that an edit made, so that the model reads them with the edit's result."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from triode.actors.patching.files import File, Replacement
from triode.actors.sandbox import Sandbox
from triode.actors.system.channels import gather
from triode.actors.tools.tool import Call
from triode.pipeline.errors import TriodeError
from triode.pipeline.syntax import Problem, new_syntax_error

if TYPE_CHECKING:
    from triode.actors.tools.language_server import LanguageServer

_MOST_SHOWN = 20
_LONGEST_MESSAGE = 300


class Diagnostics:
    """Checks one session's edits. A language server starts at the first edit of a file of its."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._servers: dict[str, LanguageServer] = {}

    async def report(self, call: Call, written: Sequence[Replacement]) -> str:
        """The new errors, for the model. It is empty if there are none."""
        changed = [each for each in written if each.before != each.after]
        problems = {
            each.path: [problem]
            for each in changed
            if isinstance(each.after, File)
            and (problem := new_syntax_error(each.path, _earlier(each, changed), each.after.data))
        }
        # In a file that does not parse, a server would find many errors with that one cause.
        broken = set(problems)
        asking = (partial(_ask, server, call, changed) for server in self._configured(call))
        for found in await gather(*asking):
            for path in found.keys() - broken:
                problems.setdefault(path, []).extend(found[path])
        lines = [
            _line(call, path, problem)
            for path in sorted(problems)
            for problem in sorted(problems[path], key=lambda problem: problem.line)
        ]
        if len(lines) > _MOST_SHOWN:
            lines[_MOST_SHOWN:] = [f"and {len(lines) - _MOST_SHOWN} more"]
        return "\n".join(["The edit was made, and has new errors:", *lines]) if lines else ""

    def _configured(self, call: Call) -> "list[LanguageServer]":
        """The servers that the settings now ask for. The others are stopped."""
        wanted = {n: c for n, c in call.settings.config.language_servers.items() if c.enabled}
        for name, server in list(self._servers.items()):
            if server.config != wanted.get(name):
                self._servers.pop(name).stop()
        for name in wanted.keys() - self._servers.keys():
            from triode.actors.tools.language_server import LanguageServer

            self._servers[name] = LanguageServer(self._sandbox, name, wanted[name])
        return list(self._servers.values())


async def _ask(
    server: "LanguageServer", call: Call, changed: Sequence[Replacement]
) -> dict[Path, list[Problem]]:
    earlier = {each.path: _earlier(each, changed) for each in changed}
    try:
        return await server.new_problems(call.config, changed, earlier)
    except TriodeError as error:
        await call.journal.warn_once(f"The language server {server.name} is not used: {error}")
        return {}


def _earlier(change: Replacement, changed: Sequence[Replacement]) -> bytes | None:
    """What the file held before. A new one may have been moved from a file that is now gone."""
    if isinstance(change.before, File):
        return change.before.data
    gone = [each for each in changed if each.after is None and isinstance(each.before, File)]
    same = (each for each in gone if each.before == change.after)
    alike = (each for each in gone if len(gone) == 1 or each.path.name == change.path.name)
    source = next(same, None) or next(alike, None)
    return source.before.data if source and isinstance(source.before, File) else None


def _line(call: Call, path: Path, problem: Problem) -> str:
    workspace = call.permissions.workspace
    name = path.relative_to(workspace) if path.is_relative_to(workspace) else path
    message = " ".join(call.journal.redactor.redact(problem.message).split())
    return f"{name}:{problem.line}: {message[:_LONGEST_MESSAGE]}"
