"""What each key does."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from triode.ui.chat.actions import Actions
from triode.ui.chat.commands.table import SlashCommands
from triode.ui.chat.frontend import search_labels
from triode.ui.chat.message import TypedMessage
from triode.ui.chat.notes import Choice, notice
from triode.ui.chat.outbox import UserOutbox
from triode.ui.chat.router import InputRouter
from triode.ui.chat.state import Chat
from triode.ui.terminal.device.keys import Key
from triode.ui.terminal.device.screen import Screen
from triode.ui.terminal.dialogs.widgets import Picker
from triode.ui.terminal.input.composer import Composer, edit_externally
from triode.ui.terminal.transcript import ShownTranscript
from triode.ui.terminal.view import TerminalView
from triode.ui.terminal.voice import VoiceControls

_ALREADY_IN_BACKGROUND = (
    "Sub-agents already work in the background. Send the model a message, or use /agents to steer "
    "or stop one."
)
_SECOND_PRESS = {"esc": "rewind", "ctrl c": "quit", "ctrl d": "quit"}


@dataclass
class Keyboard:
    """Reads keys and offers each to the pager, the open dialog and the composer, in that order.

    A key that none of them uses may be a shortcut. If the terminal hangs up, it calls `quit`.
    """

    cwd: Path
    screen: Screen
    view: TerminalView
    composer: Composer
    chat: Chat[ShownTranscript]
    actions: Actions
    outbox: UserOutbox
    router: InputRouter
    commands: SlashCommands
    voice: VoiceControls
    outside_env: Callable[[], dict[str, str]]  # For the user's editor and clipboard programs.
    on_activity: Callable[[], None]  # Called for any input, including a change of focus.
    quit: Callable[[], None]
    _pressed_once: Key | None = field(default=None, init=False)

    async def run(self) -> None:
        with suppress(EOFError):
            while True:
                for key in await self.screen.keys():
                    with self.actions.showing_failure():
                        await self._press(key)
                self.view.redraw_now()
                self.on_activity()
        self.quit()

    async def _press(self, key: Key) -> None:
        again, self._pressed_once, self.view.prompt = key == self._pressed_once, None, ""
        if key == "ctrl z":
            self.voice.turn_off()
            self.screen.suspend(whole_job=True)
        elif key == "ctrl l":
            self.screen.repaint()
        elif self.voice.press(key):
            pass
        elif self.view.pager and not self.view.pager.closed:
            self.view.pager.press(key)
        elif key == "ctrl t":
            self.view.page("Transcript", self.chat.transcript.all_cells(), at_end=True)
        else:
            for unused in self.view.dialogs.press(key):
                await self._compose(unused, again)

    async def _compose(self, key: Key, again: bool) -> None:
        """Handles a key that no dialog took. `again` means that it confirms the previous key."""
        empty = not self.composer.draft.text
        if key == "?" and empty:
            await self.commands.table["help"].run("")
        elif key in ("ctrl v", "meta v"):
            await self.actions.run(self._paste_image)
        elif key == "ctrl b" and self.chat.waits_for_command:
            self.actions.start(self.outbox.send_to_background)
        elif key == "ctrl b" and empty and self.chat.has_running_agents:
            self.view.show(notice(_ALREADY_IN_BACKGROUND))
        elif self.composer.press(key):
            pass
        elif key in ("enter", "tab"):
            if self.composer.draft.message.text.strip():
                message = self.composer.take(self.chat.thread_id)
                self.router.enter(message, queue=key == "tab" and self.chat.busy)
            elif key == "enter" and self.chat.stored:
                self.actions.enqueue(self.outbox.start_stored)
        elif key == "ctrl c" and not empty:
            self.composer.clear(self.chat.thread_id)
        elif key in ("esc", "ctrl c") and self.outbox.interrupt():
            pass
        elif key in _SECOND_PRESS and empty:
            self._confirm(str(key), again)
        elif key in ("shift left", "meta up") and self.chat.has_queue:
            self.outbox.edit_last_queued()
        elif key == "shift tab":
            self.actions.enqueue(partial(self.commands.table["plan"].run, ""))
        elif key == "ctrl r":
            self.actions.start(self._search_history)
        elif key == "ctrl g":
            await self.actions.run(self._edit)

    def _confirm(self, key: str, again: bool) -> None:
        """Quitting and rewinding each take two presses of the same key."""
        if key == "esc" and (self.chat.busy or not self.chat.transcript.prompts):
            return
        if not again:
            self._pressed_once = key
            self.view.prompt = f"{key.replace(' ', '+')} again to {_SECOND_PRESS[key]}"
        elif key == "esc":
            self.actions.enqueue(partial(self.commands.table["rewind"].run, ""))
        else:
            self.quit()

    async def _search_history(self) -> None:
        choices = [Choice(text, text) for text in self.composer.history.entries]
        if text := await self.view.dialogs.ask(Picker("Earlier prompts", search_labels(choices))):
            self.composer.clear(self.chat.thread_id)
            self.composer.load(TypedMessage.typed(text))

    async def _paste_image(self) -> None:
        from triode.ui.terminal.device.clipboard import clipboard_image

        self.composer.draft.attach(await clipboard_image(self.outside_env()))

    async def _edit(self) -> None:
        message = self.composer.draft.message
        self.voice.turn_off()
        with self.screen.release():
            text = await edit_externally(message.editable, self.cwd, self.outside_env())
        self.composer.load(TypedMessage.typed(text, message.images))
