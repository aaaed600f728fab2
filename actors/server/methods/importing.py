"""Requests that do what `triode import` does, for a client."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import trio
from msgspec.structs import replace

from triode.actors.config.load import find_project
from triode.actors.importing.claude import plan_claude
from triode.actors.importing.plan import plan_import
from triode.actors.importing.steps import ImportJob, ImportStep, LeftOut, PlanEntry
from triode.actors.server.connection import Connection, Handlers, ResultWithFollowUp
from triode.actors.system.clock import new_id
from triode.actors.system.files import read_text, update_text
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import explained
from triode.pipeline.importing.settings import without_known_keys
from triode.pipeline.json_text import encode_json, parse_json
from triode.pipeline.protocol import importing as protocol
from triode.pipeline.protocol.importing import ImportItem, ItemType
from triode.pipeline.protocol.overrides import with_overrides

# By a step's kind. Any other kind is part of the settings, as MCP servers are.
_TYPES: dict[str, ItemType] = {
    "instructions": "AGENTS_MD",
    "skills": "SKILLS",
    "plugins": "PLUGINS",
    "agents": "SUBAGENTS",
    "hooks": "HOOKS",
    "prompts": "COMMANDS",
    "sessions": "SESSIONS",
}
_NAMED = ("SKILLS", "SUBAGENTS", "COMMANDS")  # Their details name each part.
_HISTORY_BYTES = 2**19


async def detect(connection: Connection, request: protocol.ImportDetect) -> protocol.Detected:
    def find() -> Iterator[ImportItem]:
        for cwd in dict.fromkeys([*[None] * request.include_home, *request.cwds]):
            plan = _plan(connection.caller, cwd, request.migration_source)
            yield from (_item(kind, steps, cwd) for kind, steps in _by_type(plan).items())

    return protocol.Detected(await trio.to_thread.run_sync(lambda: tuple(find())))


async def run_import(connection: Connection, request: protocol.Import) -> ResultWithFollowUp:
    caller = connection.caller

    def run() -> protocol.ImportCompleted:
        folders = {item.cwd or None for item in request.migration_items}
        plans = {cwd: _plan(caller, cwd, request.migration_source) for cwd in folders}
        results = [_carry_out(item, plans[item.cwd or None]) for item in request.migration_items]
        import_id = _remember(caller.home, request.provider_id, results)
        return protocol.ImportCompleted(import_id, tuple(results))

    done = await trio.to_thread.run_sync(run)
    return ResultWithFollowUp(
        protocol.ImportStarted(done.import_id), lambda: connection.deliver(done)
    )


async def add_history(
    connection: Connection, request: protocol.HistoryAdd
) -> protocol.ImportStarted:
    home, results = connection.caller.home, request.item_type_results
    import_id = await trio.to_thread.run_sync(_remember, home, request.provider_id, results)
    return protocol.ImportStarted(import_id)


async def read_history(connection: Connection, _: object) -> protocol.PastImports:
    file = _history_file(connection.caller.home)
    lines = filter(None, (read_text(file) or "").split("\n"))
    past = (parse_json(line, protocol.PastImport, f"{file} is damaged") for line in lines)
    return protocol.PastImports(tuple(past))


def _plan(caller: Caller, cwd: str | None, source: str | None) -> list[PlanEntry]:
    """Empty if the other agent has no folder there, or is one that triode cannot import from."""
    settings = find_project(caller := with_overrides(caller, {}, cwd))
    if source == "codex":  # A project's .codex is read where it is.
        job = ImportJob(caller.codex_home, caller, with_keys=False)
        return plan_import(job) if job.source.is_dir() and not cwd else []
    if source not in (None, "claude", "claude-code"):
        return []
    job = ImportJob(caller.claude_home, caller, with_keys=False)
    if cwd:
        job = replace(job, source=settings.project / ".claude", project=settings.project)
    is_home = cwd and job.source == caller.claude_home
    return plan_claude(job, settings) if job.source.is_dir() and not is_home else []


def _by_type(plan: Iterable[PlanEntry]) -> dict[ItemType, list[ImportStep]]:
    steps = defaultdict[ItemType, list[ImportStep]](list)
    for step in plan:
        if isinstance(step, ImportStep):
            steps[_TYPES.get(step.kind, "CONFIG")].append(step)
    return steps


def _item(kind: ItemType, steps: list[ImportStep], cwd: str | None) -> ImportItem:
    """The description says what the steps would let run, write or connect."""
    names = f"{len(steps)} sessions" if kind == "SESSIONS" else ", ".join(s.name for s in steps)
    text = "; ".join([f"Import {names}", *(line for step in steps for line in step.details)])
    details = {kind.lower(): [{"name": step.name} for step in steps]} if kind in _NAMED else None
    return ImportItem(kind, without_known_keys(text), cwd, details)


def _carry_out(item: ImportItem, plan: list[PlanEntry]) -> protocol.TypeResult:
    kind, cwd = item.item_type, item.cwd
    steps = _by_type(plan)[kind]
    if kind in _NAMED and isinstance(chosen := (item.details or {}).get(kind.lower()), list):
        steps = [step for step in steps if {"name": step.name} in chosen]
    successes = []
    # These are restrictions that the user had, and would lack here without being told.
    lost = (each for each in plan if isinstance(each, LeftOut) and each.is_failure)
    failures = [protocol.Failure(kind, e.why, cwd, e.name) for e in lost if kind == "CONFIG"]
    for step in steps:
        try:
            step.run()
            successes.append(protocol.Success(kind, cwd, step.name))
        except Exception as error:
            failures.append(protocol.Failure(kind, str(explained(error)), cwd, step.name))
    return protocol.TypeResult(kind, tuple(successes), tuple(failures))


def _remember(home: Path, provider_id: str | None, results: Sequence[protocol.TypeResult]) -> str:
    """Returns the import's id. The oldest entries make room."""
    successes = tuple(each for result in results for each in result.successes)
    failures = tuple(each for result in results for each in result.failures)
    past = protocol.PastImport(new_id(), provider_id, int(time.time() * 1000), successes, failures)

    def prepend(text: str) -> str:
        data = (encode_json(past) + b"\n" + text.encode())[:_HISTORY_BYTES]
        return data[: data.rfind(b"\n") + 1].decode() or text

    update_text(_history_file(home), prepend)
    return past.import_id


def _history_file(home: Path) -> Path:
    return home / "imports.jsonl"


HANDLERS: Handlers = {
    protocol.ImportDetect: detect,
    protocol.Import: run_import,
    protocol.HistoryAdd: add_history,
    protocol.HistoryRead: read_history,
}
