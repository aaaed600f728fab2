"""`apply_patch`, `edit_file` and `write_file`.

triode writes the files itself, under the same policy as a command.
"""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from triode.actors.config.secrets import Secrets
from triode.actors.patching import PatchPlan, commit_plan, plan_patch, touched_paths
from triode.actors.patching.files import File
from triode.actors.patching.locks import PathLocks
from triode.actors.patching.plan import names_in, plan_for_entries
from triode.actors.sandbox import Sandbox
from triode.actors.sandbox.denials import hidden_from_tools
from triode.actors.sandbox.folder import in_private_tmp, locate
from triode.actors.sandbox.grants import is_granted_to_read
from triode.actors.sandbox.permissions import unwritable
from triode.actors.system.faults import contained
from triode.actors.tools.approvals import Declined
from triode.actors.tools.rewrites import refuse_unseen
from triode.actors.tools.tool import Call, Tool, ToolOutput
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.known_secrets import is_env_file
from triode.pipeline.patch import GRAMMAR, Add, Delete, Operation, Patch, Update, parse_patch
from triode.pipeline.patch.edits import ApplyPatch, EditFile, WriteFile, operations_of
from triode.pipeline.paths import is_absolute, slashed, with_home
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol.items import Change, ChangeKind, FileChange
from triode.pipeline.protocol.questions import Grant
from triode.pipeline.redaction import placeholders_in
from triode.pipeline.sampling import ToolSpec
from triode.pipeline.tools import schema_of

if TYPE_CHECKING:
    from triode.actors.tools.diagnostics import Diagnostics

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
_EDIT_FILE = "Replace exact text in a file. old_string must be unique, unless replace_all."
_WRITE_FILE = "Create a file, or replace all of it."
PATCH_SPEC = ToolSpec("apply_patch", _DESCRIPTION, schema_of(ApplyPatch), GRAMMAR)


class HeredocPatch(ApplyPatch, frozen=True):
    """A patch that came as a shell command, with the folders that it changed into."""

    folders: tuple[str, ...]


_Edit = ApplyPatch | EditFile | WriteFile


class Editor:
    """The tools that change files, bound to one session. They differ only in their arguments."""

    def __init__(self, locks: PathLocks, secrets: Secrets, sandbox: Sandbox) -> None:
        self._locks = locks
        self._secrets = secrets
        self._sandbox = sandbox
        self._diagnostics: Diagnostics | None = None

    def tools(self) -> list[Tool]:
        return [
            Tool(PATCH_SPEC.name, _DESCRIPTION, ApplyPatch, self._edit, "exclusive", GRAMMAR),
            Tool("edit_file", _EDIT_FILE, EditFile, self._edit, "exclusive"),
            Tool("write_file", _WRITE_FILE, WriteFile, self._edit, "exclusive"),
        ]

    async def _edit(self, call: Call, edit: _Edit) -> ToolOutput:
        permissions = call.permissions
        cwd = call.cwd.joinpath(*edit.folders) if isinstance(edit, HeredocPatch) else call.cwd
        cwd = permissions.real_path(cwd)
        if isinstance(edit, ApplyPatch):
            try:
                patch = parse_patch(edit.input)
            except TriodeError:
                await call.start(FileChange(call.id, ()))
                raise
        else:
            patch = operations_of(edit, os.path.exists(permissions.real_path(cwd / edit.file_path)))
        patch = _with_real_paths(patch, permissions)
        paths = touched_paths(patch, cwd)
        # A new file is written in two operations, which are one change to whoever sees them.
        named = outline(patch if isinstance(edit, ApplyPatch) else patch[:1], cwd)
        private = {path for path in paths if in_private_tmp(path, permissions)}
        if private or any(_is_only_in_sandbox(name, cwd, permissions) for name in names_in(patch)):
            await call.start(item := FileChange(call.id, named))
            if private and private != paths:
                raise TriodeError(
                    "Nothing was written: a patch cannot change files both in /tmp and elsewhere. "
                    "Send two patches."
                )
            plan = await self._edit_in_sandbox(call, edit, patch, cwd)
            item = replace(item, status="completed", changes=_changes(plan))
            return ToolOutput(plan.summary, item=call.journal.redactor.redact_item(item), value={})
        async with self._locks.hold(paths):
            try:
                plan = self._plan(call, edit, patch, cwd, paths)
                await refuse_unseen(call, _rewritten(plan, edit, patch, cwd))
            except TriodeError:
                await call.start(FileChange(call.id, named))
                raise
            item = call.journal.redactor.redact_item(FileChange(call.id, _changes(plan)))
            await call.start(item)
            outside = unwritable(call.permissions, sorted(paths))
            await call.approvals.require_patch(item, Grant(paths=tuple(map(str, outside))))
            async with call.acting(may_write=False):
                # What the user was shown and has approved must not turn into something else.
                is_shown = bool(outside) or call.settings.config.approval_policy == "untrusted"
                # Nor may a whole file replace what the user has only just saved.
                is_final = is_shown or isinstance(edit, WriteFile)
                plan = commit_plan(
                    plan,
                    call.settings.caller.umask,
                    None if is_final else partial(self._plan, call, edit, patch, cwd, paths),
                    partial(call.recorder.patching, scratch=call.permissions.temp),
                )
        # A remark in brackets, such as that a file was replaced, may be a surprise.
        remarks = plan.summary if ")\n" in f"{plan.summary}\n" else ""
        done = replace(item, status="completed")
        output = ToolOutput(plan.summary, item=done, value={}, notice=remarks)
        call.if_interrupted = lambda: output
        async with contained("Checking the edit for errors"):
            if errors := await self._errors_in(call, plan):
                notice = f"{remarks}\n{errors}".lstrip()
                return replace(output, text=f"{plan.summary}\n{errors}", notice=notice)
        return output

    def _plan(
        self, call: Call, edit: _Edit, patch: Patch, cwd: Path, paths: set[Path]
    ) -> PatchPlan:
        for path in paths:  # A grant makes a credential readable, but never writable.
            if not call.permissions.can_read(path) or is_granted_to_read(path, call.permissions):
                raise Declined(hidden_from_tools(path, call.permissions, call.may_escalate))
        may_copy = placeholders_in(repr(edit)) and any(is_env_file(path.name) for path in paths)
        sources = self._secrets.in_env_files(call.permissions.can_read) if may_copy else None
        plan = plan_patch(patch, cwd, paths, call.journal.redactor, sources)
        return _as_one_change(plan, edit, patch)

    async def _errors_in(self, call: Call, plan: PatchPlan) -> str:
        from triode.actors.tools.diagnostics import Diagnostics

        self._diagnostics = self._diagnostics or Diagnostics(self._sandbox)
        return await self._diagnostics.report(call, plan.replacements)

    async def _edit_in_sandbox(self, call: Call, edit: _Edit, patch: Patch, cwd: Path) -> PatchPlan:
        """For an image's files and the session's /tmp, which only commands can reach."""
        from triode.actors.sandbox.files import SandboxFiles

        def path_of(name: str) -> Path:
            return Path(os.path.normpath(call.permissions.shown_path(cwd) / name))

        journal = await call.recorder.before_command(call.permissions)
        files = SandboxFiles(self._sandbox, call.permissions, journal, call.recorder.follow)
        async with call.acting(may_write=False):
            entries = {path: await files.read(path) for path in {*map(path_of, names_in(patch))}}
            if not isinstance(edit, ApplyPatch):
                patch = operations_of(edit, any(entries.values()))
            plan = plan_for_entries(patch, path_of, entries, call.journal.redactor)
            await files.replace(plan.replacements)
        return _as_one_change(plan, edit, patch)


def _real(name: str, permissions: Permissions) -> str:
    """The model knows the workspace by its alias, and the home as `~`."""
    name = str(with_home(name, permissions.shown_home)) if slashed(name)[:2] == "~/" else name
    return (
        str(permissions.real_path(Path(name))) if permissions.alias and is_absolute(name) else name
    )


def _rewritten(
    plan: PatchPlan, edit: _Edit, patch: Patch, cwd: Path
) -> Iterator[tuple[Path, bytes, bytes]]:
    whole = (each for each in patch if isinstance(edit, WriteFile) or isinstance(each, Add))
    paths = touched_paths(tuple(whole), cwd)
    for each in plan.replacements:
        if each.path in paths and isinstance(each.before, File) and isinstance(each.after, File):
            yield each.path, each.before.data, each.after.data


def _with_real_paths(patch: Patch, permissions: Permissions) -> Patch:
    def moved(operation: Operation) -> Operation:
        if isinstance(operation, Update) and operation.move_to:
            operation = replace(operation, move_to=_real(operation.move_to, permissions))
        return replace(operation, path=_real(operation.path, permissions))

    return tuple(map(moved, patch))


def _is_only_in_sandbox(name: str, cwd: Path, permissions: Permissions) -> bool:
    return permissions.in_image and permissions.is_in_image(locate(cwd / name, cwd, permissions))


def _as_one_change(plan: PatchPlan, edit: _Edit, patch: Patch) -> PatchPlan:
    """`write_file` makes a new file in two operations."""
    if not (isinstance(edit, WriteFile) and isinstance(patch[0], Add)):
        return plan
    added = replace(plan.changes[0], diff=edit.content)
    return replace(plan, changes=(added,), summary=plan.summary.partition("\n")[0])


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
