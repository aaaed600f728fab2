"""What the user has approved beyond one call: for this session, or always in this project."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import trio

from triode.actors.config.grants import ProjectGrants
from triode.actors.transcript_writer import Journal
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.approval import in_force
from triode.pipeline.protocol.questions import Right
from triode.pipeline.transcript.records import GrantsRecord


class Grants:
    """The kept rights of the user's own thread, which its sub-agents share.

    Those for the session are in the transcript, so they come back when the thread is resumed.
    """

    _settings: Settings
    _stored: ProjectGrants

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._always: tuple[Right, ...] = ()
        self._in_question: dict[Right, trio.Event] = {}

    def configure(self, settings: Settings) -> list[str]:
        """Reads the project's rights, which another session may have changed. Returns warnings."""
        self._settings, self._stored, self._always = settings, ProjectGrants(settings), ()
        try:
            self._always = self._stored.read()
        except TriodeError as error:
            return [f"No saved grant applies. {error}"]
        return []

    def held(self, settings: Settings) -> tuple[Right, ...]:
        """The rights in force under `settings`, which may be those of a sub-agent."""
        writes, record = settings.config.sandbox_mode != "read-only", self._record
        rights = in_force(settings, self._always, writes)
        rights += in_force(settings, record.rights, writes or record.read_only)
        return tuple(dict.fromkeys(rights))

    def may_keep_for_project(self, rights: Sequence[Right]) -> bool:
        """Whether these rights would be in force if they were saved."""
        usable = in_force(self._settings, rights, not self._read_only)
        usable = [right for right in usable if right.kind != "action"]
        return not self._stored.is_ignored and 0 < len(usable) == len(rights)

    async def keep_for_session(self, rights: Sequence[Right]) -> None:
        record = self._record
        # Otherwise one yes in a read-only sandbox would bring back every earlier right to write.
        earlier = in_force(self._settings, record.rights, record.read_only or not self._read_only)
        kept = tuple(dict.fromkeys([*earlier, *rights]))
        await self._journal.record(GrantsRecord(record.project, kept, self._read_only))

    async def keep_for_project(self, rights: Sequence[Right]) -> None:
        try:
            await trio.to_thread.run_sync(self._stored.change, lambda saved: (*saved, *rights))
        except TriodeError as error:
            await self._journal.warn(f"Your approval holds only for this session. {error}")
            await self.keep_for_session(rights)
        else:
            self._always = tuple(dict.fromkeys((*self._always, *rights)))

    @asynccontextmanager
    async def asking_about(self, rights: Sequence[Right]) -> AsyncIterator[None]:
        """First waits for any open question about one of them, whose answer may settle this one."""
        while earlier := self._in_question.keys() & rights:
            await self._in_question[earlier.pop()].wait()
        self._in_question |= dict.fromkeys(rights, answered := trio.Event())
        try:
            yield
        finally:
            for right in set(rights):
                del self._in_question[right]
            answered.set()

    @property
    def _read_only(self) -> bool:
        return self._settings.config.sandbox_mode == "read-only"

    @property
    def _record(self) -> GrantsRecord:
        record, project = self._journal.state.grants, self._stored.project
        return record if record and record.project == project else GrantsRecord(project, ())
