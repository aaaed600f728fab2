"""The tools that a turn offers, and which of them a call means."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from triode.actors.extensions.registry import Extensions
from triode.actors.tools import dynamic, image, interaction, patch, shell
from triode.actors.tools.tool import Call, Tool, ToolOutput
from triode.pipeline.config.schema import Config
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import ToolCall
from triode.pipeline.models.facts import ModelFacts
from triode.pipeline.patch import heredoc_patch
from triode.pipeline.sampling import ToolSpec
from triode.pipeline.tools import check_arguments, parse_object, search_tools


# MERGED actors/tools/search: `tool_search` and `call_tool`: tools that are found, not listed, so the list never changes.
class ToolSearch(Struct, frozen=True):
    query: str
    limit: Annotated[int, Meta(gt=0)] = 8


class CallTool(Struct, frozen=True):
    name: str
    # Some models send the object as a string of JSON.
    arguments: dict[str, Any] | str = {}


async def _tool_search(call: Call, arguments: ToolSearch) -> ToolOutput:
    specs = [tool.spec() for tool in await call.turn.setup.toolbox.searchable()]
    found = search_tools(specs, arguments.query, arguments.limit)
    if not found:
        return ToolOutput(f"Nothing matches. The tools are: {', '.join(s.name for s in specs)}.")
    described = (spec.as_function() for spec in found)
    return ToolOutput(msgspec.json.Encoder().encode_lines(described).decode())


async def _call_tool(call: Call, arguments: CallTool) -> ToolOutput:
    """The toolbox unwraps one layer, so only a call of itself gets here."""
    return ToolOutput("Name a tool that tool_search found.", failed=True)


TOOL_SEARCH = Tool(
    "tool_search",
    "Find more tools: sub-agents, memory, past threads, and those of connected servers.",
    ToolSearch,
    _tool_search,
    gate="none",
)
CALL_TOOL = Tool("call_tool", "Call a tool that tool_search found.", CallTool, _call_tool, "none")


# MERGED actors/tools/toolbox: The tools that a turn offers, and which of them a call means.
class Toolbox:
    def __init__(
        self,
        facts: ModelFacts,
        config: Config,
        dynamic_tools: tuple[dict[str, Any], ...],
        extensions: Extensions,
        listed: tuple[ToolSpec, ...],
    ) -> None:
        """`listed` are the extensions' tools that the thread began with."""
        self._extensions = extensions
        self._own = {tool.name: tool for tool in _built_in(facts, config)}
        for tool in dynamic.declared(dynamic_tools):
            if self._own.setdefault(tool.name, tool) is not tool:
                raise TriodeError(f"there is already a tool named {tool.name}")
        own = (tool.spec() for tool in self._own.values())
        self.specs = (*own, *(spec for spec in listed if spec.name not in self._own))

    async def searchable(self) -> list[Tool]:
        for extension in self._extensions:
            await extension.settle()
        return [tool for extension in self._extensions for tool in extension.tools()]

    async def resolve(self, call: ToolCall) -> tuple[Tool, object]:
        values = {"input": call.arguments} if call.freeform else parse_object(call.arguments)
        tool, arguments = await self._checked(call.name, values)
        if isinstance(arguments, CallTool):
            inner = arguments.arguments
            values = parse_object(inner) if isinstance(inner, str) else inner
            tool, arguments = await self._checked(arguments.name, values)
        if isinstance(arguments, shell.Script) and (heredoc := heredoc_patch(arguments.cmd)):
            folder, text = heredoc
            workdir = arguments.workdir if isinstance(arguments, shell.ExecCommand) else ""
            return patch.APPLY_PATCH, patch.HeredocPatch(text, (workdir, folder or ""))
        return tool, arguments

    async def _checked(self, name: str, values: dict[str, Any]) -> tuple[Tool, object]:
        tool = await self._named(name)
        if isinstance(tool.arguments, dict):  # Whoever declared the schema checks it.
            return tool, values
        return tool, check_arguments(values, tool.arguments)

    async def _named(self, name: str) -> Tool:
        ready = (tool for extension in self._extensions for tool in extension.tools())
        if tool := self._own.get(name) or next((t for t in ready if t.name == name), None):
            return tool
        if tool := next((t for t in await self.searchable() if t.name == name), None):
            return tool
        names = ", ".join(spec.name for spec in self.specs if spec.name != name)
        raise TriodeError(f"Unknown tool {name!r}. The tools are: {names}.")


def _built_in(facts: ModelFacts, config: Config) -> list[Tool]:
    if facts.small:
        return [shell.SIMPLE_EXEC_COMMAND] if config.shell_tool else []
    return [
        *([shell.EXEC_COMMAND, shell.WRITE_STDIN] if config.shell_tool else []),
        *(patch.APPLY_PATCH, interaction.UPDATE_PLAN),
        *([image.VIEW_IMAGE] if facts.images else []),
        *(interaction.REQUEST_USER_INPUT, TOOL_SEARCH, CALL_TOOL),
    ]
