"""`apply_patch`. triode writes the files itself, under the same policy as a command."""

import shlex
from collections.abc import Iterable
from contextlib import aclosing
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from triode.actors.config.secrets import Secrets
from triode.actors.patching import PatchPlan, commit_plan, plan_patch, touched_paths
from triode.actors.patching.locks import PathLocks
from triode.actors.sandbox import Command, Sandbox
from triode.actors.sandbox.folder import in_private_tmp
from triode.actors.sandbox.permissions import unwritable
from triode.actors.tools.approvals import Declined
from triode.actors.tools.tool import Call, Tool, ToolOutput
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.patch import GRAMMAR, Add, Delete, Operation, Update, parse_patch
from triode.pipeline.protocol.items import Change, ChangeKind, FileChange
from triode.pipeline.protocol.questions import Grant
from triode.pipeline.redaction import placeholders_in
from triode.pipeline.sampling import ToolSpec
from triode.pipeline.secrets import is_env_file
from triode.pipeline.tools import schema_of

_KINDS = {Add: ChangeKind("add"), Delete: ChangeKind("delete"), Update: ChangeKind("update")}
_DESCRIPTION = """\
Edit files, all or none. Format:
*** Begin Patch
*** Add File: new.py
+every line begins with a plus
*** Update File: old.py
*** Move to: optional/new/name.py
@@ def optional_line_above():
 context
-removed
+added
*** Delete File: gone.py
*** End Patch
Give enough context lines to make each @@ chunk unique, in file order, with no line numbers."""


class ApplyPatch(Struct, frozen=True):
    input: str


class HeredocPatch(ApplyPatch, frozen=True):
    """A patch that came as a shell command, with the folders that it changed into."""

    folders: tuple[str, ...]


PATCH_SPEC = ToolSpec("apply_patch", _DESCRIPTION, schema_of(ApplyPatch), GRAMMAR)


def patch_tool(locks: PathLocks, secrets: Secrets, sandbox: Sandbox) -> Tool:
    run = partial(_apply_patch, locks, secrets, sandbox)
    return Tool(PATCH_SPEC.name, _DESCRIPTION, ApplyPatch, run, "exclusive", GRAMMAR)


async def _apply_patch(
    locks: PathLocks, secrets: Secrets, sandbox: Sandbox, call: Call, arguments: ApplyPatch
) -> ToolOutput:
    cwd = call.cwd.joinpath(*arguments.folders) if isinstance(arguments, HeredocPatch) else call.cwd
    patch = parse_patch(arguments.input)
    paths = touched_paths(patch, cwd)
    if private := {path for path in paths if in_private_tmp(path, call.permissions)}:
        await call.start(item := FileChange(call.id, outline(patch, cwd)))
        if private != paths:
            raise TriodeError("Send the files in /tmp in a patch of their own.")
        summary = await _apply_in_sandbox(sandbox, call, arguments.input, cwd)
        return ToolOutput(summary, item=replace(item, status="completed"))
    async with locks.hold(paths):
        try:
            # A grant makes a hidden path readable, but never writable.
            if hidden := [path for path in paths if not call.config.permissions.can_read(path)]:
                raise Declined(f"The sandbox does not allow access to {hidden[0]}.")
            redactor = call.journal.redactor
            restoring = redactor if placeholders_in(arguments.input) else None
            may_copy = restoring and any(is_env_file(path.name) for path in paths)
            sources = secrets.in_env_files(call.permissions.can_read) if may_copy else None
            plan = plan_patch(patch, cwd, paths, restoring, sources)
        except TriodeError:
            await call.start(FileChange(call.id, outline(patch, cwd)))
            raise
        item = redactor.redact_item(FileChange(call.id, _changes(plan)))
        await call.start(item)
        outside = unwritable(call.permissions, sorted(paths))
        await call.approvals.require_patch(item, Grant(paths=tuple(map(str, outside))))
        async with call.acting(may_write=True):
            with call.checkpoints.patching(paths):
                commit_plan(plan, call.settings.caller.umask)
    return ToolOutput(plan.summary, item=replace(item, status="completed"))


async def _apply_in_sandbox(sandbox: Sandbox, call: Call, patch: str, cwd: Path) -> str:
    """For the session's own /tmp, which only its commands see as the model does."""
    command = Command(f"printf %s {shlex.quote(patch)} | apply_patch", cwd, login=False)
    printed = b""
    async with (
        call.acting(may_write=False),
        aclosing(await sandbox.spawn(command, call.permissions)) as process,
    ):
        while data := await process.receive_some():
            printed += data
        status = await process.wait()
    text = printed.decode(errors="replace").strip()
    if status:
        raise TriodeError(text)
    return text


def outline(operations: Iterable[Operation], cwd: Path) -> tuple[Change, ...]:
    """The files that a patch names, without diffs."""
    return tuple(Change(str(cwd / each.path), _KINDS[type(each)], "") for each in operations)


def _changes(plan: PatchPlan) -> tuple[Change, ...]:
    def name(path: Path) -> str:
        return valid_unicode(str(path))

    return tuple(
        Change(name(c.path), ChangeKind(c.kind, name(c.move_path) if c.move_path else None), c.diff)
        for c in plan.changes
    )
