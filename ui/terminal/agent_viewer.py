"""The full-screen view of one sub-agent, which follows its work."""

from typing import Literal

import trio
from msgspec.structs import replace

from triode.pipeline.protocol import items
from triode.pipeline.protocol.extensions import AgentItems, AgentSummary
from triode.pipeline.protocol.items import agent_name
from triode.ui.terminal.device.keys import Key
from triode.ui.terminal.pager import Pager
from triode.ui.terminal.render.rows import Layout

Wish = Literal["message", "stop"]
_KEYS: dict[str, Wish] = {"m": "message", "x": "stop"}


class AgentViewer(Pager):
    """It closes when the user wants something of the agent, and `wish` then says what."""

    def __init__(self, agent: AgentSummary, layout: Layout) -> None:
        super().__init__(agent_name(agent.path), [], layout, at_end=True)
        self.wish: Wish | None = None
        self.completed: list[items.ThreadItem] = []
        self.while_open = trio.CancelScope()
        self._agent = agent

    def show(self, read: AgentItems) -> None:
        unchanged, agent = len(self.completed), read.agent
        if agent.task != self._agent.task:
            unchanged = 0
        self._agent = agent
        self._layout = replace(self._layout, cwd=read.cwd or self._layout.cwd)
        self.completed += read.completed
        task = items.UserMessage("", (items.TextInput(agent.task),))
        # Its answer is among its items, but not an error, or what became of its worktree.
        said = [item.text for item in self.completed if isinstance(item, items.AgentMessage)]
        rest = (agent.message or "").removeprefix("".join(said[-1:]).strip()).strip()
        ending = [items.AgentMessage("", rest)] if rest and agent.status != "running" else []
        self._title = f"{agent_name(agent.path)} · {agent.status}"
        keys = "m message · x stop · ↑↓ scroll · / search · q close"
        self.hint = keys if agent.status == "running" else Pager.hint
        self.follow([task, *self.completed, *read.running, *ending], unchanged)

    def press(self, key: Key) -> None:
        super().press(key)
        if self.closed:
            self.while_open.cancel()

    def press_own(self, key: Key) -> bool:
        if self._agent.status == "running" and key in _KEYS:
            self.wish, self.closed = _KEYS[str(key)], True
        return self.closed
