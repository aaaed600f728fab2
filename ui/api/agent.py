"""The entry points of the Python API: `open_agent`, and `run` and `run_async` for one turn."""

import os
from collections.abc import AsyncIterator, Generator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Unpack, overload

import trio

from triode.actors.server.client import open_client
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import requests
from triode.pipeline.tools import Schema
from triode.ui.api.loops import blocking, entered_on_trio, on_trio
from triode.ui.api.result import Output, Result
from triode.ui.api.thread import Prompt, Router, Thread, ThreadConnection, open_ungrouped_nursery
from triode.ui.api.tools import QuestionHandler, ThreadOptions, settings_of
from triode.ui.threads import find_thread


class Agent:
    """An app server in the program's own process, from `open_agent`.

    Its threads run side by side, and share connections and rate limits.
    """

    def __init__(self, router: Router) -> None:
        self.client = router.client  # For other requests. The router reads its events.
        self._router = router
        self._closing = AsyncExitStack()  # Empty unless the agent was opened with `await`.

    async def aclose(self) -> None:
        """Closes an agent from `await open_agent()`, as leaving its block would."""
        await self._closing.aclose()

    @on_trio
    async def start(self, *, ephemeral: bool = False, **options: Unpack[ThreadOptions]) -> Thread:
        """An ephemeral thread is not stored, so it has no resume, undo or diff."""
        handler = QuestionHandler(options)
        declared = tuple(tool.declaration for tool in handler.tools.values())
        opened = await self.client.call(
            requests.ThreadStart(
                ephemeral=ephemeral, dynamic_tools=declared, **settings_of(options)
            )
        )
        return Thread(ThreadConnection(self._router, opened.thread.id, options, handler), opened)

    @on_trio
    async def resume(self, id_or_name: str, **options: Unpack[ThreadOptions]) -> Thread:
        """A thread keeps the tools that it started with; pass their functions again."""
        if not id_or_name:  # It would be taken for the latest thread of any folder.
            raise TriodeError("there is no thread named ''; give an id or a name")
        settings = settings_of(options)
        thread_id = await find_thread(self.client, id_or_name, None)
        connection = ThreadConnection(self._router, thread_id, options, QuestionHandler(options))
        try:
            request = requests.ThreadResume(thread_id=thread_id, exclude_turns=True, **settings)
            return Thread(connection, await self.client.call(request))
        except BaseException:
            self._router.unsubscribe(thread_id)
            raise


class AgentOpening:
    """What `open_agent` returns: a block to enter or, under asyncio, an agent to await."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._closing = AsyncExitStack()

    async def __aenter__(self) -> Agent:
        opening = entered_on_trio(open_agent_for(self._caller, "triode-python"))
        return await self._closing.enter_async_context(opening)

    async def __aexit__(self, *raised: Any) -> None:
        await self._closing.__aexit__(*raised)

    def __await__(self) -> Generator[Any, None, Agent]:
        if trio.lowlevel.in_trio_task():
            raise TriodeError("under trio an agent needs a block: `async with open_agent()`")
        agent = yield from self.__aenter__().__await__()
        agent._closing = self._closing
        return agent


def open_agent(*, profile: str | None = None, env: Mapping[str, str] | None = None) -> AgentOpening:
    """Leaving the block interrupts and records whatever still runs, and ends every command."""
    environment = dict(os.environ if env is None else env)
    return AgentOpening(Caller(cwd=Path.cwd(), env=environment, profile=profile))


@asynccontextmanager
async def open_agent_for(caller: Caller, name: str) -> AsyncIterator[Agent]:
    """Opens an agent for a front end, which gives its own `Caller` and client name."""
    async with open_client(caller, name) as client, open_ungrouped_nursery() as nursery:
        # Shielded, since a turn that is being cancelled still waits for its last events.
        router, routing = Router(client), trio.CancelScope(shield=True)
        nursery.start_soon(router.run, routing)
        try:
            yield Agent(router)
        finally:
            routing.cancel()


@overload
async def run_async(
    prompt: Prompt,
    *,
    output: type[Output],
    resume: str | None = None,
    **options: Unpack[ThreadOptions],
) -> Result[Output]: ...
@overload
async def run_async(
    prompt: Prompt, *, resume: str | None = None, **options: Unpack[ThreadOptions]
) -> Result[None]: ...
@overload
async def run_async(
    prompt: Prompt, *, output: Schema, resume: str | None = None, **options: Unpack[ThreadOptions]
) -> Result[Any]: ...
async def run_async(
    prompt: Prompt,
    *,
    output: Any = None,
    resume: str | None = None,
    **options: Unpack[ThreadOptions],
) -> Result[Any]:
    """Runs a turn in a new thread, or in the one to `resume`, with an agent of its own."""
    async with open_agent() as agent:
        opening = agent.start(**options) if resume is None else agent.resume(resume, **options)
        thread = await opening
        return await thread.run(prompt, output=output)


@overload
def run(
    prompt: Prompt,
    *,
    output: type[Output],
    resume: str | None = None,
    **options: Unpack[ThreadOptions],
) -> Result[Output]: ...
@overload
def run(
    prompt: Prompt, *, resume: str | None = None, **options: Unpack[ThreadOptions]
) -> Result[None]: ...
@overload
def run(
    prompt: Prompt, *, output: Schema, resume: str | None = None, **options: Unpack[ThreadOptions]
) -> Result[Any]: ...
def run(
    prompt: Prompt,
    *,
    output: Any = None,
    resume: str | None = None,
    **options: Unpack[ThreadOptions],
) -> Result[Any]:
    """`run_async` for a program that is not async. Ctrl-C interrupts it cleanly."""
    return blocking(partial(run_async, prompt, output=output, resume=resume, **options))
