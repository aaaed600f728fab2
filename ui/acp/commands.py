"""`/permissions` and `/add-dir`, which an editor sends as prompts. The model does not see them."""

from collections.abc import Sequence

from triode.actors.server.client import Client
from triode.pipeline.protocol import items, requests
from triode.pipeline.text import spelled_line
from triode.ui.acp.messages import Json
from triode.ui.wording import grant_scope, paths_to_add

AVAILABLE: Json = {
    "sessionUpdate": "available_commands_update",
    "availableCommands": [
        {
            "name": "permissions",
            "description": "List what you have approved, or revoke one entry",
            "input": {"hint": "revoke NUMBER"},
        },
        {
            "name": "add-dir",
            "description": "Let commands write in another folder",
            "input": {"hint": "FOLDER [--save]"},
        },
    ],
}


async def run_command(client: Client, thread_id: str, prompt: Sequence[items.Input]) -> str | None:
    """What to show the user. None if the prompt is no such command."""
    match prompt:
        case [items.TextInput(text=text)]:
            name, _, argument = text.strip().partition(" ")
        case _:
            return None
    if name == "/add-dir":
        held = await client.call(paths_to_add(thread_id, argument))
    elif name == "/permissions":
        held = await client.call(requests.GrantsList(thread_id))
        if argument:
            choices = {f"revoke {n}": each.right for n, each in enumerate(held.data, 1)}
            if (right := choices.get(" ".join(argument.split()))) is None:
                return "Write it as /permissions revoke NUMBER, with a number from /permissions."
            held = await client.call(requests.GrantsRevoke(thread_id, right))
    else:
        return None
    lines = (
        spelled_line(f"{number}. {each.right} ({grant_scope(each)})")
        for number, each in enumerate(held.data, 1)
    )
    return "\n".join(lines) or "Nothing is approved beyond the sandbox."
