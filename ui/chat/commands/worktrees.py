"""/worktree: moves the thread into a worktree and back, and merges or removes one."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import worktrees
from triode.pipeline.protocol.diffs import Diff
from triode.pipeline.protocol.requests import ThreadSettingsUpdate
from triode.pipeline.protocol.worktrees import Worktree
from triode.pipeline.text import spelled_line
from triode.ui.chat.frontend import View
from triode.ui.chat.notes import FAINT, PLAIN, WARN, Choice, Note, notice, warning
from triode.ui.chat.state import AnyChat
from triode.ui.worktrees import (
    conflict_lines,
    left_out_warning,
    merged_lines,
    nothing_to_merge,
    removed_text,
    size_text,
)

WORKTREE_FORMS = {
    "/worktree new [NAME]": "copy the project, and work in the copy",
    "/worktree diff [NAME]": "show its work that is not merged",
    "/worktree merge [NAME]": "bring that work into your files",
    "/worktree remove [NAME]": "delete the copy",
    "/worktree NAME": "work in that one",
    "/worktree leave": "work in your own files again",
    "/worktree": "choose from a list",
}
_NEW = "+"  # It can be no worktree's name.


@dataclass(frozen=True)
class WorktreeCommands:
    client: Client
    chat: AnyChat
    view: View
    on_move: Callable[[], None]

    async def worktree(self, text: str) -> None:
        """`text` is an action, a name, or both. Without a name, it means the thread's worktree."""
        actions: dict[str, Callable[[Worktree], Awaitable[None]]] = {
            "diff": self._diff,
            "merge": self._merge,
            "leave": self._leave,
            "remove": self._remove,
        }
        listed = (await self.client.call(worktrees.WorktreeList(self.chat.cwd))).data
        known = {each.name: each for each in listed}
        current = next(filter(self._is_in, listed), None)
        match text.lower().split():
            case []:
                if name := current.name if current else await self._pick(listed):
                    await (self.create() if name == _NEW else self._offer(known[name]))
            case ["new", *names] if len(names) <= 1:
                await self.create(*names)
            case [action, *names] if action in actions and len(names) <= 1:
                if chosen := _named(names[0], known) if names else current:
                    await actions[action](chosen)
                elif action == "leave" or not listed:
                    raise TriodeError("This thread is in no worktree. /worktree new makes one.")
                elif chosen := await self._which(action, listed):
                    await actions[action](chosen)
            case [name]:
                await self._enter(_named(name, known, "new", *actions))
            case _:
                raise TriodeError(f"/worktree takes a name, or new, {', '.join(actions)}.")

    async def create(self, name: str | None = None, hint: str = "") -> None:
        prompts = (prompt.text for prompt in self.chat.transcript.prompts.values())
        hint = hint or self.chat.name or next(prompts, "")
        self.view.show(notice("Copying the project and its environment…"))
        self.view.redraw()
        made = await self.client.call(worktrees.WorktreeCreate(self.chat.cwd, name, hint))
        if lacking := left_out_warning(made):
            self.view.show(warning(lacking))
        await self._enter(made)

    async def _pick(self, listed: tuple[Worktree, ...]) -> str | None:
        choices = [Choice("A new worktree", _NEW)]
        choices += (Choice(each.name, each.name, each.branch) for each in reversed(listed))
        return await self.view.dialogs.choose("Worktrees", choices) if listed else _NEW

    async def _which(self, action: str, listed: tuple[Worktree, ...]) -> Worktree | None:
        choices = [Choice(each.name, each, each.branch) for each in reversed(listed)]
        return await self.view.dialogs.choose(f"{action.title()} which worktree?", choices)

    async def _offer(self, worktree: Worktree) -> None:
        move = Choice("Work in it", self._enter)
        if self._is_in(worktree):
            move = Choice("Leave it, and keep its work there", self._leave)
        choices = [
            Choice("Show its changes", self._diff),
            Choice("Merge it into your files", self._merge),
            move,
            Choice("Remove it", self._remove),
        ]
        size = [(FAINT, size_text(await self._read(worktree)))]
        if action := await self.view.dialogs.choose(f"Worktree {worktree.name}", choices, size):
            await action(worktree)

    async def _enter(self, worktree: Worktree) -> None:
        await self._move(worktree.cwd)
        self.view.show(
            notice(f"Now in the worktree {worktree.name}. /worktree merge brings its work back.")
        )

    async def _leave(self, worktree: Worktree) -> None:
        if self._is_in(worktree):
            await self._move(worktree.source_cwd)
            text = f"The thread is back in your folder. /worktree {worktree.name} reopens the copy."
            self.view.show(notice(text))

    async def _diff(self, worktree: Worktree) -> None:
        files = (await self._read(worktree)).files
        self.view.show_diff(f"Worktree {worktree.name}", Diff(files))

    async def _merge(self, worktree: Worktree) -> None:
        changes = await self._read(worktree)
        if not (changes.files or changes.conflicts):
            raise TriodeError(await nothing_to_merge(self.client, worktree.name, self.chat.cwd))
        if not await agrees_to_merge(self.view, changes):
            return
        back = " The thread works there again." * self._is_in(worktree)
        await self._move(worktree.source_cwd)
        request = worktrees.WorktreeMerge(
            self.chat.thread_id, worktree.name, bool(changes.conflicts)
        )
        merged = await self.client.call(request)
        # The turn's summary lists the files, so only those that need the user are named again.
        title = f"Merged {worktree.name} into your files.{back} /undo takes the merge back."
        self.view.show(listing(title, merged_lines(replace(merged, paths=merged.marked))))

    async def _remove(self, worktree: Worktree) -> None:
        trial = worktrees.WorktreeRemove(worktree.name, self.chat.cwd, dry_run=True)
        if losses := (await self.client.call(trial)).losses:
            self.view.show(
                listing(
                    f"Removing {worktree.name} would discard this:", [*map(spelled_line, losses)]
                )
            )
            if not await _confirm(self.view, f"Remove {worktree.name}?", "Discard that work"):
                return
        await self._leave(worktree)
        request = worktrees.WorktreeRemove(worktree.name, self.chat.cwd, bool(losses))
        self.view.show(notice(removed_text(worktree.name, await self.client.call(request))))

    async def _read(self, worktree: Worktree) -> worktrees.WorktreeChanges:
        return await self.client.call(worktrees.WorktreeRead(worktree.name, self.chat.cwd))

    async def _move(self, cwd: str) -> None:
        change = ThreadSettingsUpdate(self.chat.thread_id, cwd=cwd)
        self.chat.settings = await self.client.call(change)
        self.on_move()

    def _is_in(self, worktree: Worktree) -> bool:
        return Path(self.chat.cwd).is_relative_to(worktree.root)


def _named(name: str, known: dict[str, Worktree], *actions: str) -> Worktree:
    if name in known:
        return known[name]
    from difflib import get_close_matches

    close = get_close_matches(name, [*known, *actions])
    advice = f"Did you mean {close[0]}?" if close else f"/worktree new {name} makes it."
    raise TriodeError(f"There is no worktree named {name}. {advice}")


async def agrees_to_merge(view: View, changes: worktrees.WorktreeChanges) -> bool:
    """It asks only if something conflicts."""
    if not changes.conflicts:
        return True
    view.show(listing("Some changes conflict with yours", conflict_lines(changes)))
    return await _confirm(view, "Merge anyway?", "Merge, and mark the conflicts")


async def _confirm(view: View, question: str, yes: str) -> bool:
    choices = [Choice("Change nothing", False), Choice(yes, True)]
    return bool(await view.dialogs.choose(question, choices))


def listing(title: str, lines: list[str]) -> Note:
    styled = ((WARN if line.startswith(("conflict", "left")) else FAINT, line) for line in lines)
    return Note([(PLAIN, title)], records=[[[span]] for span in styled])
