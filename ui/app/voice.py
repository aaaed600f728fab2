"""A tab's microphone and speaker. static/voice.js is the other end."""

from base64 import b64decode, b64encode
from collections.abc import Callable

import trio

from triode.pipeline.errors import TriodeError
from triode.ui.app.tab import Action, Tab
from triode.ui.app.thread import AppThread
from triode.ui.chat.voice import Voice


class TabVoice:
    """It belongs to the tab and not to its page, as a new thread's first turn replaces the page."""

    has_echo = False  # The browser cancels it.

    def __init__(self, tab: Tab, nursery: trio.Nursery) -> None:
        self.requests: dict[str, Action] = {"voice": self._control, "audio": self._recorded}
        self._tab, self._nursery = tab, nursery
        self._running: tuple[AppThread, Voice] | None = None
        self._on_audio: Callable[[bytes], None] | None = None

    def keep_to(self, thread: AppThread | None) -> None:
        """Speech that was meant for one thread must not go on, or arrive, in another."""
        if self._running and self._running[0] is not thread:
            self._running[1].cancel()

    async def open(self, on_audio: Callable[[bytes], None], plays: bool) -> None:
        self._on_audio = on_audio
        self._tab.send("microphone", isOn=True)

    def close(self) -> None:
        self._on_audio = None
        self._tab.send("microphone", isOn=False)

    def play(self, samples: bytes) -> None:
        self._tab.send("play", samples=b64encode(samples).decode())

    def drop_unplayed(self) -> None:
        self._tab.send("hush")

    async def _recorded(self, samples: str) -> bool:
        """False tells the script that nobody listens."""
        if self._on_audio:
            self._on_audio(b64decode(samples))
        return bool(self._on_audio)

    async def _control(self, wish: str) -> None:
        """Asking to "dictate" or to "talk" finishes whichever is running."""
        if self._running:
            voice = self._running[1]
            if wish == "escape" and voice.is_speaking:
                await voice.interrupt()
            elif wish in ("escape", "cancel"):
                voice.cancel()
            else:
                voice.finish()
        elif wish in ("dictate", "talk"):
            if not (thread := self._tab.thread):
                raise TriodeError("Open a thread first.")
            voice = Voice(self._tab.app.client, thread.chat, thread, self)
            self._running = thread, voice
            self._nursery.start_soon(self._run, thread, voice, wish)

    async def _run(self, thread: AppThread, voice: Voice, wish: str) -> None:
        try:
            with thread.actions.showing_failure():
                await self._tab.app.attach(thread)
                if wish == "dictate":
                    await voice.dictate(lambda text: self._tab.send("dictated", text=text))
                else:
                    await thread.move_if_wanted("voice")
                    await voice.talk()
        finally:
            self._running = None
            thread.redraw()
