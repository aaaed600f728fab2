"""The composer, where the user writes: the draft, its suggestions and earlier prompts."""

import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import trio

from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.ui.chat.completions import Completer, word_at_end
from triode.ui.chat.message import TypedMessage
from triode.ui.chat.notes import FAINT, Choice, Row
from triode.ui.terminal.device.keys import Burst, Key, Paste
from triode.ui.terminal.input.draft import Draft
from triode.ui.terminal.render.cells import PROMPT
from triode.ui.terminal.render.choices import choice_rows

if TYPE_CHECKING:
    from triode.ui.terminal.input.vim import Vim

SUGGESTIONS = 8
NEWLINE_KEYS = ("ctrl j", "shift enter", "meta enter")


class PromptHistory(Protocol):
    """Earlier prompts. They are stored on the terminal's machine, even if the server is remote."""

    @property
    def entries(self) -> Sequence[str]:
        """Newest first, each once."""

    def add(self, text: str, thread_id: str) -> None: ...

    def erase_text(self, text: str) -> None: ...


class Composer:
    """Holds the unsent draft. `App` owns it, the keyboard edits it and the view draws it."""

    def __init__(self, caller: Caller, history: PromptHistory) -> None:
        self.draft = Draft(caller)
        self.history = history
        self.vim: Vim | None = None
        self.suggestions: Sequence[Choice[str]] = ()
        self.completers: Sequence[Completer] = ()
        self._completing: tuple[Completer, re.Match[str]] | None = None
        self._selected = 0
        self._recalled = -1  # An index into the history; -1 is the user's own draft.
        self._own = TypedMessage("")
        self._holds_blocked = False

    def use_vim(self, is_on: bool) -> None:
        from triode.ui.terminal.input.vim import Vim

        self.vim = Vim(self.draft) if is_on else None

    def take(self, thread_id: str = "") -> TypedMessage:
        """Empties the draft, adds it to the history and returns it."""
        message, self._holds_blocked = self.draft.message, False
        # A command without arguments is quicker to find in its menu.
        if not re.fullmatch(r"\s*(/\w+\s*)?", message.text):
            self.history.add(message.editable, thread_id)
        self.load(TypedMessage(""))
        if self.vim:
            self.vim.restart()
        return message

    def clear(self, thread_id: str) -> None:
        """An unsent draft is kept in the history, unless it began as input that a hook blocked."""
        if self._holds_blocked:
            self.load(TypedMessage(""))
        self.take(thread_id)

    def withhold(self, blocked: TypedMessage) -> None:
        """Keeps a message that a hook blocked out of the history, since it may hold a secret."""
        self.history.erase_text(blocked.text)
        self._holds_blocked = True

    def load(self, message: TypedMessage) -> None:
        self.draft.load(message)
        self._recalled = -1
        self._dismiss()

    def insert(self, text: str) -> None:
        self.draft.insert(text)

    def give_back(self, messages: Sequence[TypedMessage]) -> None:
        """Puts unsent messages in front of the draft."""
        if messages:
            self.load(TypedMessage.joined([*messages, self.draft.message]))

    def press(self, key: Key) -> bool:
        """Returns whether the composer used the key."""
        if self.suggestions and key in ("up", "down", "ctrl p", "ctrl n", "tab", "enter", "esc"):
            return self._press_suggestions(key)
        return self._press_vim(self.vim, key) if self.vim else self._press_draft(key)

    def _press_vim(self, vim: "Vim", key: Key) -> bool:
        if isinstance(key, str) and re.fullmatch("meta .", key):  # Esc and a key, close together.
            vim.press("esc")
            key = key[-1]
        if isinstance(key, Burst) and vim.is_normal:
            for character in key.text:
                self._press_vim(vim, character)
            return True
        text, position, pending = self.draft.text, self.draft.position, vim.pending
        if not vim.press(Paste("\n") if key in NEWLINE_KEYS else key):
            return self._press_draft(key)
        self._dismiss()
        is_stuck = (text, position) == (self.draft.text, self.draft.position)
        if key in ("j", "k") and is_stuck and not pending:
            self._recall(self._recalled + (1 if key == "k" else -1))
        return True

    def _press_draft(self, key: Key) -> bool:
        if key == "enter" and self.draft.text[: self.draft.position].endswith("\\"):
            self.draft.press("backspace")
            key = "ctrl j"
        if self.draft.press(Paste("\n") if key in NEWLINE_KEYS else key):
            self._holds_blocked &= bool(self.draft.text) or self._recalled >= 0
            self.suggest()
            return True
        if key in ("up", "down", "ctrl p", "ctrl n"):
            self._recall(self._recalled + (1 if key in ("up", "ctrl p") else -1))
            return True
        return False

    def suggest(self) -> None:
        before = self.draft.text[: self.draft.position]
        was_completing = self._completing
        self._dismiss()
        if completing := word_at_end(self.completers, before):
            self._completing = completer, word = completing
            if completer.prepare and not was_completing:
                completer.prepare()
            self.suggestions = completer.suggest(word[1])

    def refresh(self) -> None:
        """Suggests again, because a completer's list has changed."""
        if self._completing:
            self.suggest()

    def rows(self, width: int, height: int, focused: bool) -> list[Row]:
        rule = [(FAINT, "─" * width)]
        draft = self.draft.rows(width, max(min(height - 2, 12), 1), PROMPT, focused)
        space = min(SUGGESTIONS, height - len(draft) - 3)
        suggested = choice_rows(self.suggestions, self._selected, width, space)
        return [rule, *draft, rule, *suggested, *([[]] if suggested else [])]

    def _press_suggestions(self, key: Key) -> bool:
        assert self._completing
        completer, word = self._completing
        value = self.suggestions[self._selected].value
        if key == "tab" and completer.narrows and completer.narrows(value) and value != word[1]:
            self.draft.replace(*word.span(1), value)
            self.suggest()
            return True
        if key in ("tab", "enter"):
            self.draft.replace(word.start(), word.end(), "")
            (self.draft.insert_path if completer.is_path else self.draft.insert)(value)
        if key in ("tab", "enter", "esc"):
            self._dismiss()
            return not (key == "enter" and completer.submits)
        self._selected += 1 if key in ("down", "ctrl n") else -1
        self._selected %= len(self.suggestions)
        return True

    def _dismiss(self) -> None:
        self.suggestions, self._completing, self._selected = (), None, 0

    def _recall(self, index: int) -> None:
        if -1 <= index < len(self.history.entries):
            if self._recalled < 0:
                self._own = self.draft.message
            self.load(TypedMessage.typed(self.history.entries[index]) if index >= 0 else self._own)
            self._recalled = index


async def edit_externally(text: str, cwd: Path, env: dict[str, str]) -> str:
    """Lets the user change the text in their own editor, which needs the terminal to itself."""
    editor = (
        env.get("VISUAL") or env.get("EDITOR") or ("notepad" if sys.platform == "win32" else "vi")
    )
    with tempfile.TemporaryDirectory(prefix="triode-") as folder:
        file = Path(folder, "prompt.md")
        file.write_text(text, "utf-8", "replace")
        # As in git, the variable may hold arguments.
        command = ["/bin/sh", "-c", f'exec {editor} "$1"', "sh", str(file)]
        if sys.platform == "win32":
            from triode.ui.terminal.device.on_windows import run_editor

            ran = await run_editor(editor, file, env)
        else:
            ran = await trio.run_process(command, stdin=None, check=False, cwd=cwd, env=env)
        if ran.returncode or not file.exists():
            raise TriodeError(
                f"The editor `{editor}` ended with status {ran.returncode}, so the draft is "
                "unchanged. VISUAL or EDITOR names the editor."
            )
        return file.read_text("utf-8-sig", "replace").rstrip("\n")
