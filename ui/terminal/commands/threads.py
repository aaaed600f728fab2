"""Commands that start, leave or reshape a thread."""

from typing import TYPE_CHECKING, Literal

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.items import AgentMessage, TextInput, UserMessage
from triode.pipeline.protocol.requests import (
    FilesReverted,
    ThreadCompactStart,
    ThreadDiffsList,
    ThreadFork,
    ThreadNameSet,
    ThreadRead,
    ThreadRedo,
    ThreadResume,
    ThreadRevert,
    ThreadStart,
    ThreadUndo,
)
from triode.ui.terminal.dialogs.setup import ThreadPicker
from triode.ui.terminal.dialogs.widgets import Menu, TextEntry, paragraphs
from triode.ui.terminal.input.draft import TypedMessage
from triode.ui.terminal.render import words
from triode.ui.terminal.render.calls import file_diffs
from triode.ui.terminal.render.cells import Cell, Note, notice
from triode.ui.terminal.render.choices import Choice
from triode.ui.terminal.render.rows import FAINT, GOOD, PLAIN, WARN
from triode.ui.text import one_line
from triode.ui.threads import find_thread
from triode.ui.wording import unrestored_files

if TYPE_CHECKING:
    from triode.ui.terminal.app import App


# MERGED ui/terminal/commands/files: Commands about the workspace's files, and for taking text out.
INIT_PROMPT = (
    "Write an AGENTS.md at the root of this project, for a coding agent that is new to it. Read "
    "the project first. Give the commands that build, test and lint it, its layout, and the "
    "conventions that the code does not make obvious. State only what you have checked, in under "
    "60 lines. If the file exists, keep what is right in it and improve the rest."
)


async def diff(app: "App", _: str) -> None:
    cells: list[Cell] = []
    for turn in (await app.client.call(ThreadDiffsList(app.chat.thread_id))).data:
        cells += [UserMessage(turn.turn_id, (TextInput(turn.prompt),)), *file_diffs(turn.diff)]
    if cells:
        app.view.page("Changes", cells)
    else:
        app.show(notice("No changes to show. This thread made none, or they were undone."))


async def undo(app: "App", _: str) -> None:
    files = await app.client.call(ThreadUndo(app.chat.thread_id))
    app.show(reverted_note("Undid the changes to", files, app.cwd))


async def redo(app: "App", _: str) -> None:
    files = await app.client.call(ThreadRedo(app.chat.thread_id))
    app.show(reverted_note("Redid the changes to", files, app.cwd))


def reverted_note(did: str, files: FilesReverted, cwd: str) -> Note:
    kept = [(path, reason) for _, path, reason in unrestored_files(files)]
    records = [
        [[(PLAIN, words.short_path(path, cwd))], [(WARN, reason)]]
        for path, reason in [*((path, "") for path in files.restored), *kept]
    ]
    mark = (WARN, "! ") if kept else (GOOD, "✓ ")
    return Note([(PLAIN, f"{did} {words.count(len(files.restored), 'file')}")], mark, records)


async def init(app: "App", _: str) -> None:
    app.outbox.send(TypedMessage(INIT_PROMPT))


async def copy(app: "App", _: str) -> None:
    cells = reversed(app.chat.transcript.cells)
    answers = (cell.text for cell in cells if isinstance(cell, AgentMessage) and cell.text)
    if (answer := next(answers, None)) is None:
        raise TriodeError("There is no answer to copy yet.")
    app.screen.copy(answer)
    app.show(notice("Sent the last answer to your terminal's clipboard."))


async def export(app: "App", name: str) -> None:
    from triode.ui.export import as_markdown

    read = await app.client.call(ThreadRead(app.chat.thread_id, include_turns=True))
    name = name or f"triode-{read.thread.id}.md"
    path = app.caller.locate(name)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(as_markdown(read.thread))
    except OSError as error:
        raise TriodeError(f"Cannot create {name}: {error.strerror}. Try /export NAME.") from None
    app.show(notice(f"Saved this thread as {name}."))


# MERGED ui/terminal/commands/threads: Commands that start, leave or reshape a thread.
GIST = 64
_SCOPES: list[Choice[Literal["conversation", "files", "both"]]] = [
    Choice("The conversation and the files", "both"),
    Choice("Only the conversation", "conversation"),
    Choice("Only the files", "files"),
]


async def new(app: "App", _: str) -> None:
    await app.open(ThreadStart(config=app.chosen), "New thread")


async def resume(app: "App", name: str) -> None:
    if name:
        thread_id: str | None = await find_thread(app.client, name, None)
    else:
        thread_id = await ThreadPicker(app.client, app.caller).pick(app.dialogs, "Resume a thread")
    if thread_id and thread_id != app.chat.thread_id:
        await app.open(ThreadResume(thread_id=thread_id), "Resumed")


async def fork(app: "App", _: str) -> None:
    await app.open(ThreadFork(thread_id=app.chat.thread_id), "Forked", replay=False)


async def rename(app: "App", name: str) -> None:
    chosen = name or await app.dialogs.ask(TextEntry("Name this thread", text=app.chat.name or ""))
    if chosen:
        await app.client.call(ThreadNameSet(app.chat.thread_id, chosen))
        app.show(notice(f"This thread is now “{chosen}”."))


async def compact(app: "App", focus: str) -> None:
    await app.client.call(ThreadCompactStart(app.chat.thread_id, focus or None))


async def rewind(app: "App", _: str) -> None:
    prompts = app.chat.transcript.prompts
    if not prompts:
        raise TriodeError("There is no earlier prompt to go back to.")
    turns = [Choice(one_line(prompt.text, GIST), turn_id) for turn_id, prompt in prompts.items()]
    menu = Menu("Rewind to before…", turns, selected=len(turns) - 1)
    menu.gives_way = True  # One Esc too many opens it.
    if (turn_id := await app.dialogs.ask(menu)) is None:
        return
    prompt = prompts[turn_id]
    place = f"before “{one_line(prompt.text, GIST)}”"
    quote = paragraphs([(FAINT, f"To {place}")])
    if (scope := await app.dialogs.ask(Menu("Rewind what?", _SCOPES, quote))) is None:
        return
    rewound = await app.client.call(ThreadRevert(app.chat.thread_id, turn_id, scope))
    if scope != "files":
        app.show(notice(f"Rewound to {place}. The model forgets the rest."))
        app.composer.give_back([TypedMessage.of(prompt)])
    if rewound.files:
        app.show(reverted_note("Restored", rewound.files, app.cwd))
