"""Builds the terminal's parts, gives each the others that it uses, and runs their tasks.

terminal
├─ view           paints, at most once a frame
├─ keyboard       reads keys, even before the server is up
├─ signals
├─ asker          shows the server's questions, while there are any
└─ connection
   ├─ listener    applies the server's events to the chat
   └─ actions     runs messages and commands, in the order they were entered

A message travels keyboard → composer → router → outbox → server, and what comes back travels
listener → chat → transcript → view → screen.
"""

import os
import signal
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import redirect_stderr, suppress
from functools import partial

import trio

from triode.actors.server.client import open_client
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.handshake import ServerStatusRead
from triode.pipeline.protocol.notifications import TurnCompleted
from triode.pipeline.protocol.settings import SetupRead
from triode.pipeline.signals import ENDING_SIGNALS
from triode.ui import humanize
from triode.ui.chat.actions import Actions
from triode.ui.chat.commands.table import SlashCommands
from triode.ui.chat.completions import Completions
from triode.ui.chat.notes import ACCENT, BOLD, FAINT, Note
from triode.ui.chat.outbox import UserOutbox
from triode.ui.chat.router import InputRouter
from triode.ui.chat.sign_in import SignIn
from triode.ui.chat.state import Chat
from triode.ui.opening import Opening
from triode.ui.terminal.asker import Asker
from triode.ui.terminal.commands import TerminalCommands
from triode.ui.terminal.connection import BranchReader, DeferredClient, Listener
from triode.ui.terminal.device.screen import Screen
from triode.ui.terminal.dialogs.setup import ThreadPicker, ask_provider, ask_trust
from triode.ui.terminal.input.composer import Composer, PromptHistory
from triode.ui.terminal.keyboard import Keyboard
from triode.ui.terminal.transcript import ShownTranscript
from triode.ui.terminal.view import TerminalView
from triode.ui.terminal.voice import VoiceControls
from triode.ui.threads import find_thread
from triode.version import __version__

if sys.platform == "win32":
    _FROM_KEYS = (signal.SIGINT, signal.SIGBREAK)
    _OTHER_SIGNALS = ()
else:
    _FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)
    _OTHER_SIGNALS = (signal.SIGWINCH, signal.SIGTSTP)
_ENDING_SIGNALS = {*ENDING_SIGNALS, *_FROM_KEYS}


class App:
    """One run of the interactive terminal. `ui/cli` creates it, and no part refers back to it.

    However `run` ends, the terminal's modes are restored, the transcript stays in the scrollback
    and an unsent draft is in the prompt history. A turn ends too, unless another process runs it.
    """

    def __init__(
        self,
        caller: Caller,
        history: PromptHistory,
        typed_ahead: bytes,
        editor_env: Callable[[], dict[str, str]],
    ) -> None:
        self.caller = caller
        self.ended_by: int | None = None  # The signal that ended the run, if one did.
        self.left_running = False  # A turn or a job goes on in a server that outlives this process.
        self._until_quit = trio.CancelScope()

        self._client = client = DeferredClient()
        self._screen = screen = Screen(caller.env, typed_ahead)
        self.chat = chat = Chat(ShownTranscript(), str(caller.cwd), self._turn_ended)
        self.composer = composer = Composer(caller, history)
        self._view = view = TerminalView(screen, chat, composer, caller.user_home)
        self._actions = actions = Actions(view)
        self.outbox = outbox = UserOutbox(client, chat, composer, actions)
        asker = Asker(chat, view, actions, outbox.interrupt)
        self._branch = branch = BranchReader(client, chat, actions)
        self._listener = Listener(client, chat, view, asker, actions, branch.refresh)

        self._voice = voice = VoiceControls(client, chat, view, composer, actions)
        self._sign_in = SignIn(client, view, editor_env)
        self._commands = commands = SlashCommands(
            client,
            chat,
            view,
            composer,
            outbox,
            actions,
            TerminalCommands(
                client, chat, view, composer, self._listener, actions, voice, caller, self._quit
            ),
            self._sign_in,
            self._open_thread,
            branch.refresh,
            caller.user_home,
        )
        completions = Completions(client, chat, composer, commands, actions)
        composer.completers = completions.completers
        self._router = router = InputRouter(
            chat, composer, actions, outbox, commands, completions, view.show, "Tab"
        )

        self._keyboard = Keyboard(
            caller.cwd,
            screen,
            view,
            composer,
            chat,
            actions,
            outbox,
            router,
            commands,
            voice,
            editor_env,
            self._saw_input,
            self._quit,
        )

    async def run(self, opening: Opening) -> None:
        view = self._view
        folder = humanize.short_path(self.chat.cwd, self.caller.user_home, "~")
        view.show(Note([(BOLD, "triode"), (FAINT, f" {__version__}  {folder}")], (ACCENT, "▲ ")))
        with (
            trio.open_signal_receiver(*_OTHER_SIGNALS, *_ENDING_SIGNALS) as signals,
            self._screen,
            redirect_stderr(view.stderr),
        ):
            try:
                async with trio.open_nursery() as nursery:
                    self._actions.nursery = nursery
                    nursery.start_soon(view.run)
                    nursery.start_soon(self._keyboard.run)
                    nursery.start_soon(self._handle_signals, signals)
                    if sys.platform == "win32":
                        from triode.ui.terminal.device.on_windows import watch_size

                        nursery.start_soon(watch_size, self._screen.size, view.redraw_now)
                    await view.painted.wait()  # Loading the server would delay the first frame.
                    await self._run_connected(opening)
                    nursery.cancel_scope.cancel()
            finally:
                self.composer.give_back(self.chat.queued)
                self.composer.clear(self.chat.thread_id)
                view.finish()

    def _saw_input(self) -> None:
        if not self._until_quit.cancel_called:  # After that, the server may be gone.
            self._branch.refresh_if_old()

    def _quit(self) -> None:
        self._until_quit.cancel()

    async def _run_connected(self, opening: Opening) -> None:
        async with open_client(
            self.caller, "triode-terminal", in_background=True, detaches=True
        ) as client:
            self._client.connect(client)
            with self._until_quit:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._listener.run)
                    if await self._open_first_thread(opening):
                        if opening.worktree is not None:
                            await self._commands.worktrees.create(hint=opening.worktree)
                        self._view.redraw()
                        await self._actions.run_queue(after_each=self._router.submit_queued)
                    self._quit()
            if self.chat.busy or self.chat.jobs:
                await self._check_left_running()

    async def _open_thread(
        self,
        request: requests.ThreadOpening[requests.ThreadOpened],
        heading: str,
        replay: bool = True,
        has_task: bool = False,
    ) -> UserOutbox:
        await self._listener.open_thread(request, heading, replay)
        return self.outbox

    async def _open_first_thread(self, opening: Opening) -> bool:
        """Asks the questions of a first run and opens a thread. False if the user backs out."""
        client, dialogs, home = self._client, self._view.dialogs, self.caller.user_home
        setup = await client.call(SetupRead())
        self._view.configure(setup)
        if setup.trust and not await ask_trust(client, dialogs, setup.trust, home):
            return False
        if opening.action != "start":
            return await self._open_stored_thread(opening)  # It brings its own provider.
        if setup.providers and not await ask_provider(
            client, dialogs, setup.providers, self._sign_in.run
        ):
            return False
        await self._listener.open_thread(requests.ThreadStart())
        return True

    async def _open_stored_thread(self, opening: Opening) -> bool:
        if (thread_id := await self._choose_stored_thread(opening)) is None:
            return False
        cwd = str(self.caller.cwd) if opening.moves else None
        open_thread = self._listener.open_thread
        if opening.action == "fork":
            await open_thread(requests.ThreadFork(thread_id=thread_id, cwd=cwd), "Forked")
        else:
            await open_thread(requests.ThreadResume(thread_id=thread_id, cwd=cwd), "Resumed")
        return True

    async def _choose_stored_thread(self, opening: Opening) -> str | None:
        if opening.thread or opening.last:
            folder = None if opening.everywhere else self.caller.cwd
            return await find_thread(self._client, opening.thread, folder, or_in_worktrees=True)
        picker = ThreadPicker(self._client, self.caller, opening.everywhere)
        return await picker.pick(self._view.dialogs, f"{opening.action.title()} a thread")

    async def _check_left_running(self) -> None:
        with trio.move_on_after(1), suppress(TriodeError):  # A stuck server must not hold the exit.
            server = await self._client.call(ServerStatusRead())
            outlives_us = self.caller.is_remote or server.pid != os.getpid()
            self.left_running = outlives_us and self.chat.thread_id in server.busy_threads

    async def _handle_signals(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            if sys.platform != "win32" and number == signal.SIGTSTP:
                self._voice.turn_off()
                self._screen.suspend(whole_job=False)
            elif self._screen.released and number in _FROM_KEYS:
                pass  # The key was pressed in the external editor, and is meant for it.
            elif number in _ENDING_SIGNALS:
                self.ended_by = number
                self._quit()
            self._view.redraw_now()

    def _turn_ended(self, ended: TurnCompleted) -> None:
        chat, turn = self.chat, ended.turn
        self.outbox.turn_ended(ended)
        self._branch.refresh()
        if not chat.goes_on_after(ended) and self._screen.focused is False:
            self._view.alert("agent-turn-complete", f"The turn is {turn.status}")
        if chat.proposed and not (chat.has_queue or chat.busy):
            self._actions.start(partial(self._commands.plan.offer_to_implement, chat.proposed))
        self._router.submit_queued()
