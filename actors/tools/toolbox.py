"""The tools that a turn offers, and which of them a call means.

The tools in a request never change within a thread, so that the provider's cache holds. All
others, such as those of MCP servers and sub-agents, are found with `find_tools` and run through
`call_tool`. Which built-in tools are listed depends on those that the model was trained on.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from importlib.util import find_spec
from pathlib import PurePath
from typing import Annotated, Any, Protocol

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from triode.actors.system.files import checked_path
from triode.actors.tools import basic, dynamic, patch
from triode.actors.tools.read import VIEW_IMAGE, Reader
from triode.actors.tools.shell import ExecCommand, Script, Shell
from triode.actors.tools.tool import Call, Tool, ToolOutput
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import ToolCall
from triode.pipeline.patch import heredoc_patch
from triode.pipeline.patch.edits import EditFile, WriteFile
from triode.pipeline.reading import ReadFile
from triode.pipeline.sampling import ToolSpec
from triode.pipeline.tools import (
    check_arguments,
    identifier,
    knows_code_mode,
    parse_object,
    usual_edit_tool,
)
from triode.pipeline.turn_config import TurnConfig

_FIND_TOOLS = "Find more tools: {web}sub-agents, memory, past threads, connected servers."
_CALL_TOOL = "Call a tool that find_tools found."
_OF_REPLACING = {"edit_file", "write_file"}
_OF_CODE_MODE = {"exec", "wait"}
# These names are so common that a client's own tool may have one, and then takes its place.
_REPLACEABLE = {"read_file", *_OF_REPLACING}


class ToolSource(Protocol):
    """Something whose tools may change during a session, such as an extension."""

    def tools(self) -> Iterable[Tool]: ...

    async def wait_for_tools(self) -> None: ...


class FindTools(Struct, frozen=True):
    query: str
    limit: Annotated[int, Meta(gt=0)] = 8


class CallTool(Struct, frozen=True):
    name: str
    # Some models send the object as a string of JSON.
    arguments: dict[str, Any] | str = {}


class CallToolWithText(CallTool, frozen=True):
    """For Gemini, which refuses or leaves empty an object whose properties are not declared."""

    arguments: Annotated[
        dict[str, Any] | str,
        Meta(extra_json_schema={"type": "string"}, description="A JSON object, as text."),
    ] = {}


class BoundTools(Struct, frozen=True):
    """The built-in tools that need parts of their session, with those bound in."""

    shell: Shell
    editor: patch.Editor
    reader: Reader
    # Gives `exec` and `wait`, for the tools that scripts are to be told of.
    code_mode: Callable[[Sequence[Tool]], list[Tool]]
    # Each tool that touches files or processes goes through this, which may move it elsewhere.
    placed: Callable[[Tool], Tool] = lambda tool: tool


class Toolbox:
    """The tools of one turn. `specs` are those that its requests list; all can be called."""

    def __init__(
        self,
        config: TurnConfig,
        bound: BoundTools,
        dynamic_tools: tuple[dict[str, Any], ...],
        sources: Sequence[ToolSource],
        listed: tuple[ToolSpec, ...],
        may_escalate: bool,
    ) -> None:
        """`listed` are the extensions' tools that the thread began with."""
        self._sources = sources
        self._apply_patch = bound.placed(bound.editor.tools()[0])
        self._user_home = config.shown_home
        declared = list(dynamic.declared(dynamic_tools))
        taken = {tool.name for tool in declared}
        built_in = self._built_in(config, bound, may_escalate)
        built_in = [tool for tool in built_in if tool.name not in taken & _REPLACEABLE]
        self.has_code_mode = _uses_code_mode(config) and taken.isdisjoint(_OF_CODE_MODE)
        useless = _not_for(config, taken, self.has_code_mode)
        offered = [tool for tool in built_in if tool.name not in useless]
        if self.has_code_mode:
            direct = [tool for tool in offered if tool is basic.REQUEST_USER_INPUT]
            nested = [tool for tool in offered if tool not in direct and tool.name != "call_tool"]
            built_in += (scripting := bound.code_mode(nested))
            offered = [*scripting, *direct]
        self._own = {tool.name: tool for tool in built_in}
        for tool in declared:
            if self._own.setdefault(tool.name, tool) is not tool:
                raise TriodeError(f"there is already a tool named {tool.name}")
        own = (tool.spec() for tool in (*offered, *declared))
        self.specs = (*own, *(spec for spec in listed if spec.name not in self._own))

    def for_scripts(self) -> "Toolbox":
        """The tools that a script can call. It runs no scripts, and asks only if the model may."""
        nested = copy(self)
        left_out = _OF_CODE_MODE | ({basic.REQUEST_USER_INPUT.name} - {s.name for s in self.specs})
        nested._own = {name: tool for name, tool in self._own.items() if name not in left_out}
        nested.specs = ()
        return nested

    async def resolve(self, call: ToolCall) -> tuple[Tool, object]:
        """The tool to run, and its checked arguments. Raises if the call is not valid."""
        values = {"input": call.arguments} if call.freeform else parse_object(call.arguments)
        tool, arguments = await self._checked(call.name, values)
        if isinstance(arguments, CallTool):
            inner = arguments.arguments
            values = parse_object(inner) if isinstance(inner, str) else inner
            tool, arguments = await self._checked(arguments.name, values)
        if isinstance(arguments, Script) and (heredoc := heredoc_patch(arguments.cmd)):
            folder, text = heredoc
            workdir = arguments.workdir if isinstance(arguments, ExecCommand) else ""
            return self._apply_patch, patch.HeredocPatch(text, (workdir, folder or ""))
        if isinstance(arguments, ReadFile | EditFile | WriteFile):
            # Hooks must see the path that the tool will use.
            first, *rest = PurePath(checked_path(arguments.file_path)).parts or [""]
            if first == "~":
                return tool, replace(arguments, file_path=str(self._user_home.joinpath(*rest)))
        return tool, arguments

    async def searchable(self) -> list[Tool]:
        for source in self._sources:
            await source.wait_for_tools()
        return [tool for source in self._sources for tool in source.tools()]

    async def everything(self) -> list[Tool]:
        return [*self._own.values(), *await self.searchable()]

    async def _checked(self, name: str, values: dict[str, Any]) -> tuple[Tool, object]:
        tool = await self._named(name)
        if isinstance(tool.arguments, dict):  # Whoever declared the schema checks it.
            return tool, values
        return tool, check_arguments(values, tool.arguments)

    async def _named(self, name: str) -> Tool:
        ready = (tool for source in self._sources for tool in source.tools())
        if tool := self._own.get(name) or next((t for t in ready if t.name == name), None):
            return tool
        for tool in await self.everything():
            if name in (tool.name, identifier(tool.name)):
                return tool
        names = [spec.name for spec in self.specs] or self._own
        others = ", ".join(each for each in names if each != name)
        raise TriodeError(f"Unknown tool {name!r}. The tools are: {others}.")

    def _built_in(self, config: TurnConfig, bound: BoundTools, may_escalate: bool) -> list[Tool]:
        facts, has_shell = config.target.facts, config.settings.config.shell_tool
        commands = bound.shell.tools(facts.small, may_escalate) if has_shell else []
        if facts.small:
            return [*map(bound.placed, commands)]
        call_tool = CallToolWithText if facts.chat_dialect == "gemini" else CallTool
        web = "web pages, " * (may_escalate or _reaches_the_web(config))
        return [
            *map(bound.placed, commands),
            # Whoever takes the shell away does not expect the model to read their files.
            *([bound.placed(bound.reader.tool(facts.images))] if has_shell else []),
            *map(bound.placed, bound.editor.tools()),
            basic.UPDATE_PLAN,
            *([bound.placed(bound.reader.view_image)] if facts.images else []),
            basic.REQUEST_USER_INPUT,
            Tool("find_tools", _FIND_TOOLS.format(web=web), FindTools, self._search, "independent"),
            Tool("call_tool", _CALL_TOOL, call_tool, _call_tool, "independent"),
        ]

    async def _search(self, call: Call, arguments: FindTools) -> ToolOutput:
        from triode.actors.search.ranking import ranked

        specs = [tool.spec() for tool in await self.searchable()]
        found = [spec for spec in specs if spec.name in arguments.query.split()]
        if len(found) < len(arguments.query.split()):
            # A word of the name counts double.
            texts = [f"{spec.name} {spec.name}: {spec.description}" for spec in specs]
            order = await ranked(texts, arguments.query, call.settings.config.memories)
            found += [specs[at] for at in order if specs[at] not in found]
        if not (found := found[: arguments.limit]):
            return ToolOutput(
                f"Nothing matches. The tools are: {', '.join(s.name for s in specs)}."
            )
        described = (spec.as_function() for spec in found)
        return ToolOutput(msgspec.json.Encoder().encode_lines(described).decode())


async def _call_tool(call: Call, arguments: CallTool) -> ToolOutput:
    """`resolve` unwraps `call_tool` once, so this runs only if it was asked to call itself."""
    return ToolOutput("Give the name of a tool that find_tools found.", failed=True)


def _reaches_the_web(config: TurnConfig) -> bool:
    """Without asking anyone."""
    held, searches = config.permissions, config.settings.config.web_search != "disabled"
    return searches or not held.confined or held.open_network or bool(held.hosts.allow)


def _not_for(config: TurnConfig, taken: set[str], code_mode: bool) -> set[str]:
    """The built-in tools that this model has no use for. `taken` are a client's tools."""
    settings = config.settings.config
    useless = {basic.REQUEST_USER_INPUT.name} if settings.headless else set()
    # `read_file` shows images too, but a script needs the name to tell what it will get.
    if settings.shell_tool and "read_file" not in taken and not code_mode:
        useless.add(VIEW_IMAGE)
    style = settings.edit_tool or usual_edit_tool(config.target.model)
    if style == "patch" or not taken.isdisjoint(_OF_REPLACING):
        return useless | _OF_REPLACING
    return useless | {"apply_patch"}


def _uses_code_mode(config: TurnConfig) -> bool:
    settings = config.settings.config
    if config.target.facts.small or settings.code_mode is False:
        return False
    is_usual = settings.shell_tool and knows_code_mode(config.target.model)
    if not (settings.code_mode or is_usual):
        return False
    if not (has_engine := find_spec("_quickjs") is not None) and settings.code_mode:
        raise TriodeError("code_mode needs the quickjs-ng package. Install it, or unset code_mode.")
    return has_engine
