"""The keys and the status row of dictation and of a spoken conversation."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from triode.actors.server.client import Client
from triode.ui.chat.actions import Actions
from triode.ui.chat.state import AnyChat
from triode.ui.terminal.device.keys import Key
from triode.ui.terminal.input.composer import Composer
from triode.ui.terminal.view import TerminalView

if TYPE_CHECKING:
    from triode.ui.chat.voice import Voice


@dataclass(frozen=True)
class VoiceControls:
    client: Client
    chat: AnyChat
    view: TerminalView
    composer: Composer
    actions: Actions

    async def toggle_conversation(self, _: str) -> None:
        if self.chat.voice:
            self.chat.voice.finish()
        else:
            self.actions.start(self._voice().talk)

    def press(self, key: Key) -> bool:
        """It gets keys before a dialog does, so that Enter cannot answer one that has just come."""
        if not (voice := self.chat.voice):
            if key == "ctrl s":
                self.actions.start(self._dictate)
            return key == "ctrl s"
        if key == "ctrl s":
            voice.finish()
        elif self.view.pager:
            return False
        elif key == "enter" and voice.is_dictation:
            voice.finish()
        elif key == "ctrl c" or (key == "esc" and voice.is_dictation):
            voice.cancel()
        elif key == "esc" and voice.is_speaking:
            self.actions.start(voice.interrupt)
        else:
            return False
        return True

    def turn_off(self) -> None:
        """For when the screen is given to another program, and so cannot show the microphone."""
        if self.chat.voice:
            self.chat.voice.finish()

    async def _dictate(self) -> None:
        await self._voice().dictate(self._insert)

    def _voice(self) -> "Voice":
        from triode.ui.chat.voice import Voice
        from triode.ui.terminal.device.sound import SystemSound

        sound = SystemSound(has_echo=not self.view.options.headphones)
        return Voice(self.client, self.chat, self.view, sound)

    def _insert(self, text: str) -> None:
        draft = self.composer.draft
        draft.insert(f" {text}" if draft.text[: draft.position][-1:].strip() else text)
        self.view.dialogs.give_way()
