"""Which turn an undo or a redo acts on, as a thread's transcript tells it."""

from collections.abc import Callable

from msgspec import Struct

from triode.pipeline.protocol.items import UserMessage
from triode.pipeline.transcript import records
from triode.pipeline.transcript.reader import Transcript
from triode.pipeline.undo.steps import UndoError

# It comes before the name of a folder or a journal that is on another machine.
ELSEWHERE = "ssh:"


class Checkpointed(Struct, frozen=True):
    """A turn as the first release stored it: two checkpoints, and no journal."""

    before: str
    after: str
    uncovered: tuple[str, ...]


class TurnChanges(Struct, eq=False):
    """One turn's changes to files, and the journals of each undo and redo of them."""

    turn_id: str
    workspace: str
    # By name, oldest first. An undo reverses what is left of `done`, and a redo that of `undone`.
    done: list[str]
    undone: list[str] = []
    unrecorded: str | None = None  # Why some of its changes may be in no journal.
    checkpointed: Checkpointed | None = None

    @property
    def first_journal(self) -> str:
        """Its own, or that of its undo if the first release undid it."""
        return next(name for name in (*self.done, *self.undone) if name.startswith(self.turn_id))


class Stacks(Struct, frozen=True):
    """The last of each list is next. A turn that is only partly undone or redone is in both."""

    turns: dict[str, TurnChanges] = {}
    to_undo: list[TurnChanges] = []
    to_redo: list[TurnChanges] = []

    def next(self, undoing: bool, turn_id: str | None) -> TurnChanges:
        """The turn on top, or the one that is asked for wherever it is."""
        if turn_id is None:
            if stack := self.to_undo if undoing else self.to_redo:
                return stack[-1]
            if undoing:
                raise UndoError(
                    "nothing to undo: this thread has no file changes left to take back."
                )
            raise UndoError(
                "nothing to redo: nothing is undone since this thread last changed files."
            )
        if (turn := self.turns.get(turn_id)) is None:
            raise UndoError("that turn changed no file")
        if not (turn.done if undoing else turn.undone):
            raise UndoError(f"that turn has {'already' if undoing else 'not'} been undone")
        return turn


def stacks_in(transcript: Transcript, has_journal: Callable[[str], bool] = bool) -> Stacks:
    stacks, before = Stacks(), dict[str, str]()

    def push(turn: TurnChanges) -> None:
        stacks.turns[turn.turn_id] = turn
        stacks.to_undo.append(turn)
        stacks.to_redo.clear()

    kinds = records.ChangesRecord, records.CheckpointRecord, records.UndoRecord
    for record in transcript.select(*kinds):
        name = record.turn_id
        match record:
            case records.ChangesRecord() if name not in stacks.turns:
                if not record.only_jobs or has_journal(name):
                    push(TurnChanges(name, record.workspace, [name], [], record.unrecorded))
            case records.ChangesRecord():  # A turn on another machine has one from its start too.
                stacks.turns[name].unrecorded = record.unrecorded or stacks.turns[name].unrecorded
            case records.CheckpointRecord(after=False):
                before[name] = record.tree
            case records.CheckpointRecord() if name in before:
                if before[name] != record.tree or record.uncovered:
                    pair = Checkpointed(before[name], record.tree, record.uncovered)
                    push(TurnChanges(name, record.workspace, [name], checkpointed=pair))
            case records.UndoRecord() if name in stacks.turns:
                _apply(stacks, stacks.turns[name], record)
    return stacks


def turns_elsewhere(transcript: Transcript) -> list[str]:
    """The turns that may have changed files on another machine."""
    changes = transcript.select(records.ChangesRecord)
    return [each.turn_id for each in changes if each.workspace.startswith(ELSEWHERE)]


def prompts_in(transcript: Transcript) -> dict[str, str]:
    """The first message of each turn."""
    prompts: dict[str, str] = {}
    turn_id = ""
    for record in transcript.select(records.TurnStartRecord, records.ItemRecord):
        match record:
            case records.TurnStartRecord(turn_id):
                pass
            case records.ItemRecord(UserMessage() as message):
                prompts.setdefault(turn_id, message.text)
    return prompts


def numbers_in(transcript: Transcript) -> dict[str, int]:
    """The number by which the user knows each turn. One that a rewind has hidden has none."""
    shown = [span.began.turn_id for span in transcript.spans()]
    return {turn_id: number for number, turn_id in enumerate(reversed(shown), 1)}


def earlier_redos(stacks: Stacks, transcript: Transcript) -> list[str]:
    """The command for each turn that is undone. Nothing else shows a rewound turn's id."""
    numbers, prompts = numbers_in(transcript), prompts_in(transcript)
    undone = [id for id, turn in stacks.turns.items() if turn.undone]
    begins = {id: " ".join(prompts.get(id, "").split())[:50] for id in undone}
    return [f"  triode redo --turn {numbers.get(id, id)}  # {begins[id]}" for id in undone]


def _apply(stacks: Stacks, turn: TurnChanges, record: records.UndoRecord) -> None:
    source, target = stacks.to_undo, stacks.to_redo
    if not record.undone:
        source, target = target, source
    if turn in target:
        target.remove(turn)
    target.append(turn)
    if record.whole and turn in source:
        source.remove(turn)
    if record.journal is None:  # The first release's. The checkpoints then tell what is to do.
        name = turn.turn_id
        turn.done, turn.undone = ([], [f"{name}.undone"]) if record.undone else ([name], [])
    elif record.journal not in ("", *(journals := turn.undone if record.undone else turn.done)):
        journals.append(record.journal)
