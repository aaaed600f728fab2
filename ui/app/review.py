"""The review pane: a diff by file, with comments, reverting, undo and committing.

Comments that have not been sent are drafts, so they are the browser's to keep: see review.js.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
import trio
from markupsafe import Markup
from msgspec import Struct

from triode.pipeline.diffs import hunk_headers, text_before
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import diffs
from triode.pipeline.protocol.diffs import ChangedFile, Diff, ShownFile
from triode.pipeline.protocol.files import ReadFile
from triode.ui import humanize
from triode.ui.app.editor import editor_context
from triode.ui.app.tab import FRAME, Pane, macros
from triode.ui.chat.message import TypedMessage
from triode.ui.html.items import file_html
from triode.ui.text import fenced

_FIRST_BYTES = 8000  # The first frame has this much of the diff, which fills the window.
_MOST_LINES = 20_000  # Files beyond these are drawn only on request.
_LOOK_SECONDS = 0.3


class Comment(Struct, frozen=True):
    path: str
    line: int
    removed: bool  # The line is one of the old file, and has its number there.
    code: str
    text: str


class Drawn(NamedTuple):
    file: ChangedFile
    html: Markup
    is_whole: bool


class ReviewPane(Pane):
    """What is uncommitted in the thread's folder, or with `of=thread` what its turns changed."""

    async def load(self) -> None:
        self.requests = {"send_comments": self.send_comments, "refresh_review": self.refresh}
        self.of_thread = self.address.query.get("of") == "thread"
        self.diff = Diff(())
        self.files: dict[str, ChangedFile] = {}
        self.added = self.removed = 0
        self.problem = ""  # Why the diff may be out of date.
        self.commit_problem = ""
        self._drawn: dict[str, Drawn] = {}
        self._asked_for: set[str] = set()
        self._is_stale = False
        self._seen = self._progress
        await self._read()
        if not (self.diff.files or self.thread.chat.branch or "of" in self.address.query):
            self.of_thread = True  # There is no repository.
            await self._read()
        room = _FIRST_BYTES
        for key, file in self.files.items():
            if room > 0:
                self._draw_file(file, key, most_bytes=room)
            room -= len(file.hunks) + _FIRST_BYTES // 20

    async def run(self) -> None:
        await trio.sleep(FRAME)  # The first frame goes out before the costly rest is made.
        await self._draw()
        while True:
            await trio.sleep(_LOOK_SECONDS)
            if self._is_stale or self._seen != self._progress:
                self._is_stale, self._seen, began = False, self._progress, trio.current_time()
                try:
                    await self._read()
                    await self._draw()
                except TriodeError as error:
                    self.problem = str(error)
                self.tab.redraw()
                await trio.sleep(2 * (trio.current_time() - began))  # A busy turn comes first.

    def render(self) -> Markup:
        def part(key: str) -> Markup | None:
            return self.tab.part(key, self._drawn[key].html) if key in self._drawn else None

        files = [(file, key, part(key)) for key, file in self.files.items()]
        return Markup(macros("review").pane(self.tab, self, self.thread.chat, files))

    @property
    def path_count(self) -> int:
        """A file is listed again if somebody else has edited it between two turns."""
        return len({file.path for file in self.diff.files})

    async def refresh(self) -> None:
        self._is_stale = True

    async def show(self, key: str) -> None:
        self._asked_for.add(key)
        self._is_stale = True

    async def revert(self, path: str, version: str, hunk: str | None) -> None:
        await self.app.attach(self.thread)
        try:
            await self.app.client.call(
                diffs.FileRevert(self.thread.id, ShownFile(path, version), hunk)
            )
        finally:
            self._is_stale = True
        self.tab.toast(f"Reverted {'a hunk of ' * bool(hunk)}{path}. Undo brings it back.")

    async def compare(self, key: str) -> None:
        """Has the editor around the app show the file beside what it was."""
        file = self.files[key]
        path, is_deleted = str(Path(self.diff.root, file.path)), file.kind == "delete"
        now = b"" if is_deleted else (await self.app.client.call(ReadFile(path))).data_base64
        if (before := text_before(file.hunks, now.decode(errors="replace"))) is None:
            self._is_stale = True
            raise TriodeError(f"{file.path} has changed since, so this diff no longer fits it.")
        self.tab.send("open_diff", path=path, before=before, is_deleted=is_deleted)

    async def go_back(self, command: str) -> None:
        """Runs /undo, /redo or /rewind itself, so that a refusal shows over this pane."""
        if self.thread.chat.busy:
            raise TriodeError(f"Stop the turn before you {command}.")
        await self.app.attach(self.thread)
        await self.thread.commands.table[command].run("")
        self._is_stale = True

    async def begin_commit(self) -> None:
        self.commit_problem = ""

    async def commit(self, fields: dict[str, str]) -> None:
        """A box is named for its file's version. `shown` has those that the dialog opened with."""
        message, shown = fields.pop("message"), set(fields.pop("shown").split())
        paths = {file.version: file.path for file in self.diff.files}
        files = tuple(ShownFile(paths.get(version, "A file"), version) for version in fields)
        self.commit_problem, chat = "", self.thread.chat
        try:
            if unseen := [file.path for file in files if file.version not in shown]:
                advice = "Close it, look at the changes, and press Commit again."
                raise TriodeError(f"{', '.join(unseen)} changed after this dialog opened. {advice}")
            done = await self.app.client.call(
                diffs.CommitCreate(chat.cwd, message, files, chat.folder_thread_id)
            )
        except TriodeError as error:
            self.commit_problem = str(error)
            raise TriodeError("Nothing was committed.") from None
        finally:
            self._is_stale = True
        self.tab.toast(f"Committed {humanize.count(len(files), 'file')} as {done.commit[:8]}.")

    async def send_comments(self, comments: list[Any], open_files: object = None) -> None:
        """Once this returns they are ours to keep, and the browser forgets them."""
        text = message_of(msgspec.convert(comments, list[Comment]))
        await self.app.attach(self.thread)
        await self.thread.enter(
            TypedMessage(text, context=editor_context(open_files, self.thread.chat))
        )
        self.tab.toast(f"Sent {humanize.count(len(comments), 'comment')}.")

    @property
    def _progress(self) -> object:
        """It changes whenever the thread may have changed a file."""
        chat = self.thread.chat
        return len(chat.transcript.cells), chat.busy, chat.cwd

    async def _read(self) -> None:
        thread, call = self.thread, self.app.client.call
        if not self.of_thread:
            diff = await call(
                diffs.WorkingTreeDiffRead(thread.chat.cwd, thread.chat.folder_thread_id)
            )
        else:
            diff = Diff(()) if thread.is_new else await call(diffs.ThreadDiffRead(thread.id))
        self.diff, self.files, self.problem = diff, _by_key(diff.files), ""
        self._drawn = {key: drawn for key, drawn in self._drawn.items() if key in self.files}
        self.added, self.removed = (
            sum(file.hunks.count(f"\n{sign}") for file in diff.files) for sign in "+-"
        )

    async def _draw(self) -> None:
        """Draws the files in their order while they fit, and lets frames go out between them."""
        room = _MOST_LINES
        for key, file in self.files.items():
            drawn, lines = self._drawn.get(key), file.hunks.count("\n") + 1
            if lines <= room or key in self._asked_for:
                room -= lines
                if not (drawn and drawn.file == file and drawn.is_whole):
                    self._draw_file(file, key)
                    self.tab.redraw()
                    await trio.lowlevel.checkpoint()
            else:
                self._drawn.pop(key, None)

    def _draw_file(self, file: ChangedFile, key: str, most_bytes: int | None = None) -> None:
        template, headers = macros("review"), hunk_headers(file.hunks)
        revert = partial(self.tab.click, self.revert, file.path, file.version)
        is_here = not self.thread.chat.host  # Reverting and comparing need the file itself.
        version = is_here and file.version
        has_hunks = version and file.kind == "update" and (len(headers) > 1 or file.old_path)

        def hunk_actions(index: int) -> Markup:
            may_revert = has_hunks and index < len(headers)
            return Markup(template.hunk_actions(may_revert and revert(headers[index])))

        compare = is_here and file.hunks and self.tab.click(self.compare, key)
        actions = Markup(template.file_actions(file.path, compare, version and revert(None)))
        is_whole = most_bytes is None or len(file.hunks) <= most_bytes
        self._drawn[key] = Drawn(file, file_html(file, actions, hunk_actions, most_bytes), is_whole)


def message_of(comments: Sequence[Comment]) -> str:
    """Each comment quotes its line, since the number may be out of date when the model reads it."""
    parts = ["Please address these review comments."]
    for each in sorted(comments, key=lambda comment: (comment.path, comment.line)):
        place = f"{each.path}:{each.line}{' (a removed line)' * each.removed}"
        parts.append(f"{place}\n{fenced(each.code[:500]).strip()}\n{each.text.strip()}")
    return "\n\n".join(parts)


def _by_key(files: Sequence[ChangedFile]) -> dict[str, ChangedFile]:
    """A key names the file's part. It outlasts a change, so the file stays open or closed."""
    seen = Counter[str]()  # A path is listed twice if someone else changed it between turns.
    keyed = {}
    for file in files:
        seen[file.path] += 1
        keyed[f"review-{seen[file.path]}-{quote(file.path)}"] = file
    return keyed
