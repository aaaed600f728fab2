"""Merges a worktree as a turn, so that the merge is shown, stored and undone as any turn is."""

from triode.actors.system.clock import new_id
from triode.actors.turn.turn import Turn
from triode.actors.worktrees.named import NamedWorktrees
from triode.pipeline.errors import TriodeError
from triode.pipeline.prompt import notes
from triode.pipeline.protocol.items import TextInput, UserMessage
from triode.pipeline.protocol.worktrees import Merged, WorktreeMerge


class MergeTurn:
    """`run` is the turn's task. The result is given once the turn has ended, and can be undone."""

    def __init__(self, request: WorktreeMerge) -> None:
        self._request = request
        self._outcome: Merged | TriodeError = TriodeError(
            "The merge was cut short. Merging again finishes it, and undo takes it back."
        )

    async def run(self, turn: Turn) -> None:
        name = self._request.name
        await turn.journal.emit_item(UserMessage(new_id(), (TextInput(f"/worktree merge {name}"),)))
        try:
            worktrees, spec = NamedWorktrees(turn.settings), turn.root.recorder.for_own_writes()
            merged = self._outcome = await worktrees.merge(self._request, turn.id, spec)
        except TriodeError as error:
            self._outcome = error
            raise
        await turn.journal.add_history(notes.worktree_merged(name, [*merged.marked, *merged.left]))

    async def result(self, turn: Turn) -> Merged:
        await turn.ended.wait()
        if isinstance(self._outcome, TriodeError):
            raise self._outcome
        return self._outcome
