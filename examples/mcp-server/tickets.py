"""An MCP server with one tool. It needs the official SDK: pip install 'mcp>=2'."""

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

TICKETS = {7: "The last page of results is missing.", 8: "The greeting is misspelt."}

server = MCPServer("tickets")


# triode runs a tool that is marked read-only without asking.
@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def read_ticket(number: int) -> str:
    """Read a ticket from the tracker."""
    return TICKETS.get(number, f"There is no ticket {number}.")


server.run()
