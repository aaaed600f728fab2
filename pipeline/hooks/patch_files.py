"""Shows a patch to hooks in the way that Claude Code does: as one `Edit` or `Write` per file.

Hooks that were written for Claude Code read `tool_input.file_path`, while those for Codex read
the whole patch from `tool_input.command`. A hook's matcher tells which kind it is. A call of
`edit_file` or `write_file` comes here as a patch too, so that both kinds of hook see it.
"""

import os
from collections.abc import Iterator
from typing import Any

from triode.pipeline.hooks.folders import Folders, normal
from triode.pipeline.hooks.hook import Hook, HookToolCall
from triode.pipeline.patch.parser import Add, Delete, Operation, PatchError, Update, parse_patch


def calls_for(hook: Hook, call: HookToolCall, per_file: list[HookToolCall]) -> list[HookToolCall]:
    """The calls to run the hook with, given the result of `file_calls`."""
    if not is_patch(call):
        return per_file or [call]
    if not hook.matches(["apply_patch"]):
        return per_file
    # A guard for all tools could be of either kind, and must not miss a file.
    is_for_all_tools = hook.matches(["any_tool"])
    return [call, *per_file] if is_for_all_tools and hook.is_guard else [call]


def file_calls(call: HookToolCall, folders: Folders, applied: bool) -> list[HookToolCall]:
    """A call for each file that a patch or read names, by absolute path.

    Before the patch is applied, they include both ends of a move and the file behind a link, so
    that a guard sees all that would change. Afterwards they are only the files that remain.
    """
    if not (is_patch(call) or is_read(call)):
        return []
    entered = call.input.get("folders", ())
    folder = folders.locate(*entered)

    def calls_of(name: str, names: tuple[str, ...], fields: dict[str, Any]) -> list[HookToolCall]:
        paths = [normal(written := folders.locate(*entered, name))]
        without_links = paths[0], normal(folders.real(folder) / name)
        if not applied and (target := folders.real(written)) not in without_links:
            paths.append(target)
        return [HookToolCall(names, fields | {"file_path": str(path)}) for path in paths]

    if is_read(call):
        return calls_of(call.input["file_path"], call.names, call.input)
    calls: list[HookToolCall] = []
    for operation in _operations(call):
        tool = "Write" if isinstance(operation, Add) else "Edit"
        fields = _texts(operation) | call.input
        for name in _names(operation, applied):
            calls += calls_of(name, (tool, *call.names), fields)
    return calls


def rewrites_file(event: dict[str, Any], updated: dict[str, Any] | None) -> bool:
    """Whether a hook changed one of the fields that `file_calls` adds, which no patch has."""
    if not updated or event.get("tool_name") not in ("Edit", "Write"):
        return False
    return any(updated[k] != event["tool_input"].get(k) for k in updated.keys() - {"command"})


def is_patch(call: HookToolCall) -> bool:
    return "apply_patch" in call.names and "command" in call.input


def is_read(call: HookToolCall) -> bool:
    return call.names == ("Read", "read_file")


def patched_names(call: HookToolCall) -> list[str]:
    """The files that the call is about. Empty if the patch is not valid."""
    if "file_path" in call.input:
        return [call.input["file_path"]]
    folders = call.input.get("folders", ())
    names = (name for each in _operations(call) for name in _names(each, applied=False))
    return [os.path.join(*folders, name) for name in names]


def _operations(call: HookToolCall) -> tuple[Operation, ...]:
    """There are none in a patch that the tool is going to refuse."""
    if name := call.input.get("file_path"):  # A patch's text would lose the spaces around it.
        return (Add(name, []) if "content" in call.input else Update(name, []),)
    try:
        operations = parse_patch(call.input["command"])
    except PatchError:
        return ()
    names = [name for each in operations for name in _names(each, applied=False)]
    return () if "\0" in "".join([*names, *call.input.get("folders", ())]) else operations


def _names(operation: Operation, applied: bool) -> Iterator[str]:
    destination = getattr(operation, "move_to", None)
    if not (applied and (destination or isinstance(operation, Delete))):
        yield operation.path
    if destination:
        yield destination


def _texts(operation: Operation) -> dict[str, str]:
    """What Claude Code's tools take beside the path. Guards search these for secrets."""
    if isinstance(operation, Add):
        return {"content": _text(operation.lines)}
    chunks = [] if isinstance(operation, Delete) else operation.chunks
    old = [line for chunk in chunks for line in chunk.old]
    new = [line[1:] for chunk in chunks for line in chunk.lines if not line.startswith(b"-")]
    return {"old_string": _text(old), "new_string": _text(new)}


def _text(lines: list[bytes]) -> str:
    return b"".join(line + b"\n" for line in lines).decode(errors="replace")
