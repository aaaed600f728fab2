"""The other machine, as a session uses it: its tools, its part in a turn, and its undo.

It connects when it is first needed. If the connection is lost, the executor ends every command,
the running turn fails, and the next turn or request connects again.
"""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import msgspec
import trio
from msgspec.structs import replace

from triode.actors.config.agents_md import project_documents
from triode.actors.config.project import name_outside_batch
from triode.actors.config.secrets import Secrets
from triode.actors.extensions.base import ActiveTurn, Extension, PromptContribution
from triode.actors.extensions.project_facts import wants_facts
from triode.actors.providers.model import Model
from triode.actors.ssh import messages
from triode.actors.ssh.brief import brief_for
from triode.actors.ssh.launch import open_ssh
from triode.actors.ssh.link import Link
from triode.actors.ssh.relay import Relay
from triode.actors.storage.store import ThreadStore
from triode.actors.system.clock import new_id
from triode.actors.system.project_root import worktree_folder
from triode.actors.tools.grants import Grants
from triode.actors.tools.tool import Call, CallContext, Tool, ToolOutput
from triode.actors.transcript_writer import Journal
from triode.pipeline.config.environments import chosen_environment, only_local
from triode.pipeline.config.schema import Environment
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError, ungrouped
from triode.pipeline.history import Message
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.policy.rules import Rules
from triode.pipeline.prompt import notes
from triode.pipeline.prompt.context import Document, fit_documents, fit_documents_to_small_model
from triode.pipeline.protocol import diffs, requests
from triode.pipeline.protocol.base import Request, Result
from triode.pipeline.protocol.diffs import ThreadDiffsPart
from triode.pipeline.protocol.environments import (
    EnvironmentConnected,
    EnvironmentDisconnected,
    ForMachine,
)
from triode.pipeline.protocol.goals import CheckResult
from triode.pipeline.protocol.notifications import DiffUpdated, JobsUpdated
from triode.pipeline.protocol.threads import TurnStatus
from triode.pipeline.transcript.reader import Transcript
from triode.pipeline.transcript.records import ChangesRecord
from triode.pipeline.turn_config import Remote, TurnConfig
from triode.pipeline.undo.diff import redacted_diff
from triode.pipeline.undo.stack import (
    ELSEWHERE,
    TurnChanges,
    numbers_in,
    prompts_in,
    stacks_in,
    turns_elsewhere,
)

_UNFINISHED = "The other machine never said how this ended."
_RIGHTS_USED_HERE = ("host", "port", "action")
_ENDING_SECONDS = 5  # After an interrupt, the turn's end may take this long.


class ConnectionLost(TriodeError):
    reason = "connection"


class Machine(Extension):
    """One session's connection to an executor. As an extension, it follows the session's turns."""

    _settings: Settings
    _name: str  # That of the environment which it last connected to.
    _brief: messages.Brief  # That of the applied settings.

    def __init__(self, journal: Journal, secrets: Secrets, nursery: trio.Nursery) -> None:
        self._secrets = secrets
        self._journal = journal
        self._nursery = nursery
        self._relay = Relay(journal)
        self._link: Link | None = None
        self._linked_to: Environment | None = None
        self._stop_link = trio.CancelScope()
        self._connecting = trio.Lock()
        self._is_applied = False
        self._turn: ActiveTurn | None = None
        self._turn_link: Link | None = None  # A turn keeps the connection that it began with.
        self._used_link: Link | None = None  # That of the latest turn.
        self._beginning = trio.Lock()
        self._notes: list[Message] = []

    async def describe(
        self, settings: Settings, permissions: Permissions, rules: Rules, model: Model
    ) -> TurnConfig:
        """A turn's configuration, with the other machine's folder, shell and instructions."""
        own, caller, is_small = settings.config, settings.caller, model.facts.small
        environment = chosen_environment(own)
        if worktree_folder(caller.cwd, caller.home) or name_outside_batch(".", settings):
            raise only_local("A worktree, a best of N or a batch", own.environment)
        if not environment.cwd:
            raise TriodeError(
                f"The environment {own.environment} needs a folder. Set its cwd, or give "
                "ssh://HOST/FOLDER."
            )
        link, host = await self._connected(settings), environment.ssh or ""
        brief = brief_for(settings, environment, rules, is_small)
        found = await link.call(messages.Describe(brief))
        # The user's own instructions apply, but not those of the project that is here.
        without_project = replace(settings, config=replace(own, project_doc_max_bytes=0))
        documents, warnings = project_documents(without_project, permissions)
        theirs = [Document(Path(path), text) for path, text in found.documents]
        documents += fit_documents(theirs, own.project_doc_max_bytes)[0]
        if is_small:
            documents, cuts = fit_documents_to_small_model(documents, model.name)
            warnings += cuts
        warnings += (f"On {host}: {text}" for text in found.warnings)
        if own.sandbox_workspace_write.writable_roots or own.sandbox.allow_read:
            warnings.append(
                f"--add-dir, writable_roots and allow_read do not apply on {host}. Set them in "
                "config.toml there."
            )
        return TurnConfig(
            settings=settings,
            # Hooks and code mode's engine use this machine's own sandbox, and must write nothing.
            permissions=replace(permissions.outside_image(), writable=()),
            rules=rules,
            provider_id=model.provider_id,
            target=model.target,
            shell=found.shell,
            documents=tuple(documents),
            warnings=(*settings.warnings, *rules.warnings, *warnings),
            remote=Remote(
                host, found.cwd, found.shown_cwd, found.project, found.user_home, found.sandbox
            ),
        )

    def use(self, settings: Settings) -> None:
        """For requests to a thread that no client has opened, such as an undo."""
        self._secrets.configure(settings)
        self._settings = settings
        environment = chosen_environment(settings.config)
        self._brief = brief_for(settings, environment, Rules(), is_small_model=False)

    async def configure(self, config: TurnConfig) -> PromptContribution:
        self._is_applied = config.remote is not None
        if self._is_applied:
            self._settings, self._brief = config.settings, self._brief_of(config)
        elif self._linked_to:  # The thread had no turn yet, and has moved to this machine.
            self._disconnect()
            await self._announce(EnvironmentDisconnected(self._journal.thread_id, self._name))
        return PromptContribution()

    def tell_output(self, tells: bool) -> None:
        self._relay.tells_output = tells

    def begin_turn(self, turn: ActiveTurn) -> None:
        self._turn = turn if self._is_applied else None
        self._relay.interrupt = turn.interrupt

    async def before_step(self) -> Sequence[Message]:
        if self._turn is None:
            return ()
        link, relay = await self._in_turn(), self._relay
        if relay.may_have_notes:
            relay.may_have_notes = bool(relay.jobs)
            self._notes += map(relay.message_of, (await link.call(messages.TakeNotes())).data)
        taken, self._notes = self._notes, []
        return taken

    async def before_stop(self, answer: str | None) -> None:
        """An answer that was written while the connection broke may count on a job that ended."""
        if self._turn_link and self._turn_link.failure:
            raise self._turn_link.failure

    async def end_turn(self, status: TurnStatus, answer: str | None) -> None:
        link, self._turn_link, self._turn = self._turn_link, None, None
        knows_changes = link is None
        try:
            if link and not link.failure:
                was_stopped = status == "interrupted"
                with trio.move_on_after(_ENDING_SECONDS if was_stopped else math.inf):
                    await link.call(messages.EndTurn(was_stopped))
                    knows_changes = True
        finally:
            await self._relay.end_turn(_UNFINISHED)
            if not knows_changes:  # Clients take a turn with no diff to have changed nothing.
                await self._journal.record(DiffUpdated(*self._journal.ids, "", changes=None))

    async def close(self) -> None:
        if (link := self._link) and self._relay.may_have_notes:
            with trio.move_on_after(1), suppress(TriodeError):
                self._notes += map(
                    self._relay.message_of, (await link.call(messages.TakeNotes())).data
                )
        ended = await self._relay.end_jobs("ended with triode")
        await self._journal.add_history(*self._notes, *ended)

    # The tools

    def forwarded(self, tool: Tool) -> Tool:
        return replace(tool, run=partial(self._run_call, tool.name))

    async def run_for_user(
        self, context: CallContext, script: str, seconds: float, on_end: Callable[[str], None]
    ) -> None:
        limit, text = seconds if math.isfinite(seconds) else None, _UNFINISHED
        request = messages.RunForUser(id := new_id(), _terms(context), script, limit)
        self._relay.outputs[id] = None
        try:
            await self._call_in_turn(context, request)
        except TriodeError as error:
            await self._journal.warn(text := str(error))
        finally:
            sent = self._relay.outputs.pop(id)
            on_end(sent.output.text if sent else text)

    async def run_check(self, context: CallContext, script: str) -> CheckResult:
        result = await self._call_in_turn(context, messages.RunCheck(_terms(context), script))
        return replace(result, output=self._journal.redactor.redact(result.output))

    async def fingerprints(self, check: str) -> dict[str, str]:
        return (await (await self._in_turn()).call(messages.ReadFingerprints(check))).files

    async def _run_call(self, name: str, call: Call, arguments: object) -> ToolOutput:
        kind, values = type(arguments).__name__, msgspec.to_builtins(arguments)
        request = messages.RunCall(id := new_id(), call.id, _terms(call), name, kind, values)
        self._relay.outputs[id] = None
        try:
            await self._call_in_turn(call, request)
        finally:
            sent = self._relay.outputs.pop(id)
            output = sent.output if sent else ToolOutput(_UNFINISHED, failed=True)
            call.if_interrupted = lambda: output
        if sent and sent.raised:
            if output.item:
                await self._journal.complete(output.item)
            raise TriodeError(output.text)
        return output

    # Clients' requests

    def update(self) -> JobsUpdated:
        return JobsUpdated(self._journal.thread_id, self._relay.jobs)

    async def answer(self, request: Request[Any]) -> object:
        """For the protocol's requests about jobs, diffs and the folder."""
        request = request.request if isinstance(request, ForMachine) else request
        redact = self._journal.redactor.redact
        match request:
            case requests.ThreadDiffsList():
                return await self._turn_diffs()
            case ThreadDiffsPart():
                part = await self._call(messages.ReadDiffPart(request.turn_id, request.part))
                return replace(part, diff=self._redacted_diff(part.diff))
            case requests.JobsList():
                jobs = (await self._call(request)).data if self._relay.jobs else ()
                return requests.Page(self._relay.shown(jobs))
            case diffs.WorkingTreeDiffRead():
                diff = await self._call(request)
                files = tuple(replace(file, hunks=redact(file.hunks)) for file in diff.files)
                return replace(diff, files=files)
        return await self._call(cast(Request[object], request))

    async def answer_about_grants(
        self, request: requests.GrantsRequest, own: Grants, config: TurnConfig
    ) -> requests.Page[requests.KeptRight]:
        """The rights of commands are kept there, and those of MCP tools and `web_fetch` here."""
        is_about_paths = isinstance(request, requests.GrantsAdd)
        for_here = requests.GrantsList(request.thread_id) if is_about_paths else request
        here = (await own.answer(for_here, config)).data
        here = tuple(each for each in here if each.right.kind in _RIGHTS_USED_HERE)
        return requests.Page(tuple(dict.fromkeys((*(await self._call(request)).data, *here))))

    async def journals(self, transcript: Transcript) -> Collection[str]:
        """The turns that have an undo journal."""
        names = tuple(dict.fromkeys(turns_elsewhere(transcript)))
        return {*(await self._call(messages.ListJournals(names))).data}

    async def reverse(
        self, turns: list[TurnChanges], undoing: bool, options: requests.UndoOptions
    ) -> requests.FilesReverted:
        self._relay.reversing = {turn.turn_id for turn in turns}
        try:
            files = await self._call(messages.Reverse(tuple(map(_there, turns)), undoing, options))
        finally:
            self._relay.reversing = set()
        return replace(files, turn_ids=tuple(turn.turn_id for turn in turns))

    async def _turn_diffs(self) -> tuple[list[requests.TurnDiff], int]:
        """With the number of files that they leave out."""
        assert self._journal.path
        with ThreadStore(self._settings.caller.home).reading(self._journal.path) as transcript:
            kept, prompts = await self.journals(transcript), prompts_in(transcript)
            turns = stacks_in(transcript, kept.__contains__).to_undo
            numbers = numbers_in(transcript)
        listed, left_out = [], 0
        for turn in sorted(turns, key=lambda turn: turn.turn_id):
            found = await self._call(messages.ReadDiff(_there(turn)))
            left_out += found.left_out
            if found.diff or found.left_out or found.missing:
                prompt, diff = prompts.get(turn.turn_id, ""), self._redacted_diff(found.diff)
                number = numbers.get(turn.turn_id)
                listed.append(requests.TurnDiff(turn.turn_id, prompt, diff, found.missing, number))
        return listed, left_out

    def _redacted_diff(self, diff: str) -> str:
        return redacted_diff(diff, self._journal.redactor.redact)

    # The connection

    def _brief_of(self, config: TurnConfig) -> messages.Brief:
        environment = chosen_environment(config.settings.config)
        is_small = config.target.facts.small
        return brief_for(config.settings, environment, config.rules, is_small)

    async def _call(self, request: Request[Result]) -> Result:
        link = await self._connected(self._settings)
        link.notify(messages.Use(self._brief))
        return await link.call(request)

    async def _call_in_turn(self, context: Call | CallContext, request: Request[Result]) -> Result:
        link = await self._in_turn()
        self._relay.context = context
        return await link.call(request, awaits_stop=True)

    async def _in_turn(self) -> Link:
        """The connection of the running turn, once the executor has begun that too."""
        assert self._turn
        async with self._beginning:
            if self._turn_link is None:
                self._turn_link = link = await self._connected(self._settings)
                facts = wants_facts(self._journal.state)
                stored = self._journal.path is not None
                begun = await link.call(
                    messages.BeginTurn(
                        self._brief, self._turn.id, stored, facts, self._relay.tells_output
                    )
                )
                self._notes += map(self._relay.message_of, begun.notes)
                if link is not self._used_link and self._linked_to and self._linked_to.image:
                    self._notes += notes.fresh_image(self._journal.state.history)
                self._used_link = link
                # Undo must find the turn's journal even if the connection is lost before its end.
                await self._relay.record_changes(ChangesRecord("", begun.workspace, only_jobs=True))
        if self._turn_link.failure:
            raise self._turn_link.failure
        return self._turn_link

    async def _connected(self, settings: Settings) -> Link:
        wanted = replace(chosen_environment(settings.config), cwd=None)
        async with self._connecting:
            if self._link is None or wanted != self._linked_to:
                if self._turn_link and not self._turn_link.failure:
                    raise TriodeError("An environment cannot be changed while a turn runs.")
                self._disconnect()
                with ungrouped():
                    self._link = await self._nursery.start(self._keep_link, wanted, settings)
                self._linked_to = wanted
            assert self._link
            return self._link

    def _disconnect(self) -> None:
        self._link = self._linked_to = None
        self._stop_link.cancel()

    async def _announce(self, event: EnvironmentConnected | EnvironmentDisconnected) -> None:
        """The server goes by these to tell which machine a client's next request is about."""
        await self._journal.record(event)
        await self._journal.flush()

    async def _keep_link(
        self, environment: Environment, settings: Settings, task_status: trio.TaskStatus[Link]
    ) -> None:
        journal, relay, name = self._journal, self._relay, settings.config.environment
        relay.host, self._stop_link = environment.ssh or "", trio.CancelScope()
        with self._stop_link:
            async with open_ssh(environment, settings, journal.thread_id) as ssh:
                failure = ConnectionLost(f"The connection to {relay.host} was closed.")
                try:
                    self._name = name
                    await self._announce(EnvironmentConnected(journal.thread_id, name))
                    task_status.started(ssh.link)
                    cause = await ssh.link.run(messages.FromExecutor, relay.handle)
                    self._link = None
                    cause = cause or await ssh.stop()
                    failure = ConnectionLost(
                        f"The connection to {relay.host} was lost, which ends the commands that "
                        f"ran there. The next turn connects again. {cause}".strip()
                    )
                finally:
                    fails_a_call = bool(relay.outputs)
                    ssh.link.close(failure)
                self._notes += await relay.end_jobs("ended when the connection was lost")
                await relay.fail_open_items(str(failure))
                await self._announce(EnvironmentDisconnected(journal.thread_id, name, str(failure)))
                if not fails_a_call:  # The model may think for minutes before the turn fails.
                    await journal.warn(str(failure))


def _terms(context: Call | CallContext) -> messages.CallTerms:
    return messages.CallTerms(context.output_limit, context.in_script, context.may_escalate)


def _there(turn: TurnChanges) -> TurnChanges:
    """With the names that the other machine has for its folder and its journals."""
    done, undone = ([n.removeprefix(ELSEWHERE) for n in each] for each in (turn.done, turn.undone))
    return replace(turn, workspace=turn.workspace.removeprefix(ELSEWHERE), done=done, undone=undone)
