"""What the user has approved beyond one call: for this session, or always in this project."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import trio
from msgspec.structs import replace

from triode.actors.config.grants import ProjectGrants
from triode.actors.sandbox.grants import grant_of_paths, with_grant
from triode.actors.system.files import located
from triode.actors.transcript_writer import Journal
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.approval import WRITING, barred, in_force
from triode.pipeline.protocol.questions import Right
from triode.pipeline.protocol.requests import (
    GrantsAdd,
    GrantScope,
    GrantsRequest,
    GrantsRevoke,
    KeptRight,
    Page,
)
from triode.pipeline.transcript.records import GrantsRecord
from triode.pipeline.turn_config import TurnConfig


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

    async def configure(self, settings: Settings) -> None:
        """Reads the project's rights again, since another session may have changed them."""
        self._settings, self._stored, self._always = settings, ProjectGrants(settings), ()
        try:
            self._always = self._stored.read()
        except TriodeError as error:
            await self._journal.warn_once(f"No saved grant applies. {error}")

    async def answer(self, request: GrantsRequest, config: TurnConfig) -> Page[KeptRight]:
        """Carries out a client's request, and lists what is kept after it."""
        await self.configure(config.settings)
        if isinstance(request, GrantsAdd):
            await self._add(request, config)
        elif isinstance(request, GrantsRevoke):
            await self._revoke(request.right)
        held = self.held(config.settings)
        scopes: dict[Right, GrantScope] = dict.fromkeys(self._record.rights, "session")
        scopes |= dict.fromkeys(self._always, "project")
        return Page(tuple(KeptRight(each, scopes[each], each in held) for each in scopes))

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
        earlier, read_only = record.rights, record.read_only
        if any(right.kind in WRITING for right in rights):
            if self._read_only and not read_only:  # This yes must not bring the others back.
                earlier = tuple(right for right in earlier if right.kind not in WRITING)
            read_only = self._read_only
        kept = tuple(dict.fromkeys([*earlier, *rights]))
        await self._journal.record(GrantsRecord(record.project, kept, read_only))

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

    async def _add(self, request: GrantsAdd, config: TurnConfig) -> None:
        permissions = config.permissions
        if not permissions.confined:
            raise TriodeError("There is no sandbox, so commands can use every path already.")
        paths = [located(name, config.cwd, permissions.user_home) for name in request.paths]
        if missing := [path for path in paths if not os.path.exists(path)]:
            raise TriodeError(f"{missing[0]} does not exist.")
        wanted = grant_of_paths(paths, permissions)
        if refusal := barred(config.settings, permissions, wanted):
            raise TriodeError(refusal.reason)
        if not wanted:
            raise TriodeError("Commands can write there already.")
        # A hidden path first has to become readable. One with credentials gets no further.
        rights = wanted.rights + grant_of_paths(paths, with_grant(permissions, wanted)).rights
        if request.scope == "session":
            await self.keep_for_session(rights)
        elif self.may_keep_for_project(rights):
            await self.keep_for_project(rights)
        else:
            raise TriodeError(
                "That can be granted only for this session, since the sandbox is read-only or "
                "your saved settings are ignored."
            )

    async def _revoke(self, right: Right) -> None:
        def others(rights: Sequence[Right]) -> tuple[Right, ...]:
            return tuple(each for each in rights if each != right)

        if right in (record := self._record).rights:
            await self._journal.record(replace(record, rights=others(record.rights)))
            await self._journal.flush()  # Or a crash could bring the right back.
        if right in self._always:
            await trio.to_thread.run_sync(self._stored.change, others)
            self._always = others(self._always)

    @property
    def _read_only(self) -> bool:
        return self._settings.config.sandbox_mode == "read-only"

    @property
    def _record(self) -> GrantsRecord:
        record, project = self._journal.state.grants, self._stored.project
        return record if record and record.project == project else GrantsRecord(project, ())
