"""Which thread `exec` or the terminal begins with."""

from typing import Literal, NamedTuple


class Opening(NamedTuple):  # Not a struct: the early composer should not wait for msgspec.
    """Whether to start, resume or fork a thread, and how to find a stored one.

    To resume or fork with neither `thread` nor `last`, the user picks one from a list.
    """

    action: Literal["start", "resume", "fork"] = "start"
    thread: str | None = None  # An id or a name.
    last: bool = False
    everywhere: bool = False  # Threads of other folders count too.
    moves: bool = False  # The thread goes on in the caller's folder, not in its own.
    worktree: str | None = None  # It goes on in a new worktree, which is named after this text.
