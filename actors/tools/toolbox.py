"""The tools that a turn offers, and which of them a call means.

The tools in a request never change within a thread, so that the provider's cache holds. All
others, such as those of MCP servers and sub-agents, are found with `find_tools` and run through
`call_tool`.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Protocol

import msgspec
from msgspec import Meta, Struct

from triode.actors.tools import basic, dynamic, patch
from triode.actors.tools.shell import ExecCommand, Script, Shell
from triode.actors.tools.tool import Call, Tool, ToolOutput
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import ToolCall
from triode.pipeline.patch import heredoc_patch
from triode.pipeline.sampling import ToolSpec
from triode.pipeline.tools import check_arguments, parse_object, search_tools
from triode.pipeline.turn_config import TurnConfig

_FIND_TOOLS = "Find more tools: sub-agents, memory, past threads, and those of connected servers."
_CALL_TOOL = "Call a tool that find_tools found."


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


class Toolbox:
    """The tools of one turn. `specs` are those that its requests list."""

    def __init__(
        self,
        config: TurnConfig,
        shell: Shell,
        apply_patch: Tool,
        dynamic_tools: tuple[dict[str, Any], ...],
        sources: Sequence[ToolSource],
        listed: tuple[ToolSpec, ...],
        may_escalate: bool,
    ) -> None:
        """`listed` are the extensions' tools that the thread began with."""
        self._sources = sources
        self._apply_patch = apply_patch
        self._own = {tool.name: tool for tool in self._built_in(config, shell, may_escalate)}
        for tool in dynamic.declared(dynamic_tools):
            if self._own.setdefault(tool.name, tool) is not tool:
                raise TriodeError(f"there is already a tool named {tool.name}")
        useless = basic.REQUEST_USER_INPUT if config.settings.config.headless else None
        own = (tool.spec() for tool in self._own.values() if tool is not useless)
        self.specs = (*own, *(spec for spec in listed if spec.name not in self._own))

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
        return tool, arguments

    async def _checked(self, name: str, values: dict[str, Any]) -> tuple[Tool, object]:
        tool = await self._named(name)
        if isinstance(tool.arguments, dict):  # Whoever declared the schema checks it.
            return tool, values
        return tool, check_arguments(values, tool.arguments)

    async def _named(self, name: str) -> Tool:
        ready = (tool for source in self._sources for tool in source.tools())
        if tool := self._own.get(name) or next((t for t in ready if t.name == name), None):
            return tool
        if tool := next((t for t in await self.searchable() if t.name == name), None):
            return tool
        names = ", ".join(spec.name for spec in self.specs if spec.name != name)
        raise TriodeError(f"Unknown tool {name!r}. The tools are: {names}.")

    def _built_in(self, config: TurnConfig, shell: Shell, may_escalate: bool) -> list[Tool]:
        facts = config.target.facts
        commands = (
            shell.tools(facts.small, may_escalate) if config.settings.config.shell_tool else []
        )
        if facts.small:
            return commands
        call_tool = CallToolWithText if facts.chat_dialect == "gemini" else CallTool
        return [
            *commands,
            self._apply_patch,
            basic.UPDATE_PLAN,
            *([basic.VIEW_IMAGE] if facts.images else []),
            basic.REQUEST_USER_INPUT,
            Tool("find_tools", _FIND_TOOLS, FindTools, self._search, "independent"),
            Tool("call_tool", _CALL_TOOL, call_tool, _call_tool, "independent"),
        ]

    async def searchable(self) -> list[Tool]:
        for source in self._sources:
            await source.wait_for_tools()
        return [tool for source in self._sources for tool in source.tools()]

    async def _search(self, call: Call, arguments: FindTools) -> ToolOutput:
        specs = [tool.spec() for tool in await self.searchable()]
        found = search_tools(specs, arguments.query, arguments.limit)
        if not found:
            return ToolOutput(
                f"Nothing matches. The tools are: {', '.join(s.name for s in specs)}."
            )
        described = (spec.as_function() for spec in found)
        return ToolOutput(msgspec.json.Encoder().encode_lines(described).decode())


async def _call_tool(call: Call, arguments: CallTool) -> ToolOutput:
    """`resolve` unwraps `call_tool` once, so this runs only if it was asked to call itself."""
    return ToolOutput("Name a tool that find_tools found.", failed=True)
