"""Wires one `triode apply` together: which diffs go on which branches, and what is said of them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import trio
from msgspec import Struct

from triode.actors.batch.branches import Branch, check_branch_name, open_repository
from triode.actors.batch.output import Results
from triode.actors.batch.publishing import Publisher, PullRequest
from triode.actors.config.secrets import redactor_for
from triode.actors.system.git import Git
from triode.actors.system.project_root import marked_root
from triode.pipeline.batch.commits import Commit, added_text, best_runs
from triode.pipeline.batch.runs import COMMIT_DIFF, DIFF, ORACLE, Outcome
from triode.pipeline.batch.summary import columns_of, natural_order, repository_name, some
from triode.pipeline.batch.tasks import Template, chosen_ids
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.output import clip
from triode.pipeline.redaction import Redactor
from triode.ui import humanize
from triode.ui.batch.report.runs import Entry
from triode.ui.cli.batch_results import print_unfinished
from triode.ui.cli.printing import echo
from triode.ui.text import fenced, one_line, printable

_REPOSITORIES_AT_ONCE = 4
_SUBJECT_LENGTH = 72
_BODY_BYTES = 60_000  # GitHub takes 65,536 characters.


class Application(Struct, frozen=True, kw_only=True):
    """Everything that the command line says."""

    folder: Path
    branch: str
    message: str | None
    variant: str | None
    only: tuple[str, ...]
    unchecked: bool
    dry_run: bool
    push: bool
    pr: bool
    draft: bool
    remote: str
    base: str | None


class _Change(NamedTuple):
    """A run whose diff is to be committed. The diff is read when its turn comes."""

    entry: Entry
    branch: str
    message: str
    base: str | None  # That of its pull request.


async def apply_batch(settings: Settings, asked: Application) -> int:
    """Returns the exit code. The flags are checked first, so a mistake in one commits nothing."""
    results, redactor = Results(asked.folder), await redactor_for(settings)
    publisher = Publisher(settings, asked.remote, asked.pr) if asked.push or asked.pr else None
    changes: defaultdict[str, defaultdict[str, list[_Change]]] = defaultdict(
        lambda: defaultdict(list)
    )
    skipped: defaultdict[str, list[str]] = defaultdict(list)
    # An earlier release did not record the repository. The commit shows whether it is this one.
    here = marked_root(settings.caller.cwd, [".git"]) or settings.caller.cwd
    for outcome in sorted(_chosen(list(results), asked), key=lambda o: natural_order(o.id)):
        entry = Entry(outcome, partial(results.read, outcome.folder), redactor)
        if reason := _reason_to_skip(entry, asked.unchecked):
            skipped[reason].append(outcome.id)
        else:
            change = _change(entry, asked)
            changes[outcome.repo or str(here)][change.branch].append(change)
    for name in {name for branches in changes.values() for name in branches}:
        await check_branch_name(settings, name)
    print_unfinished(results)

    fleet = _Fleet(settings, asked, redactor, publisher)
    async with trio.open_nursery() as nursery:
        for location, branches in changes.items():
            nursery.start_soon(fleet.apply_to, location, branches)
    for reason, ids in skipped.items():
        echo(f"{len(ids):,} {reason}: {some(ids)}")
    counts = ", ".join(f"{number:,} {what}" for what, number in sorted(fleet.counts.items()))
    echo(f"{counts or 'There is nothing to commit'}.")
    return int("failed" in fleet.counts)


def _chosen(outcomes: list[Outcome], asked: Application) -> list[Outcome]:
    variants = {outcome.variant for outcome in outcomes}
    if asked.variant and asked.variant not in variants:
        raise TriodeError(f"{asked.folder} has no variant {asked.variant}, only {some(variants)}")
    # The oracle's diffs are the tasks' own solutions, and would stand in for a model's failures.
    taken = {asked.variant} if asked.variant else variants - {ORACLE} or variants
    runs = best_runs(o for o in outcomes if o.variant in taken)
    named = chosen_ids([run.id for run in runs], asked.only)
    return [run for run in runs if run.id in named]


def _reason_to_skip(entry: Entry, unchecked: bool) -> str | None:
    outcome = entry.outcome
    if not outcome.succeeded:
        return "did not pass"
    if not (outcome.changed or entry.read(DIFF)):
        return "had nothing to do"
    return None if outcome.passed or unchecked else "had no check (--unchecked takes them)"


def _change(entry: Entry, asked: Application) -> _Change:
    outcome = entry.outcome
    own = {
        "id": outcome.id,
        "variant": outcome.variant,
        "repo": repository_name(outcome.repo or ""),
    }

    def filled(flag: str, template: str) -> str:
        try:
            return Template(template).fill(columns_of(outcome) | own)
        except TriodeError as error:
            raise TriodeError(f"{flag}, for the task {outcome.id}: {error}") from None

    message = filled("--message", asked.message) if asked.message else _subject(entry)
    message = printable(entry.redactor.redact(message)).strip() or outcome.id
    base = asked.base and filled("--base", asked.base)
    return _Change(entry, filled("--branch", asked.branch), message, base)


def _subject(entry: Entry) -> str:
    """The first line of the task's prompt."""
    prompt = entry.redactor.redact(entry.prompt()).strip()
    return one_line(prompt.partition("\n")[0], _SUBJECT_LENGTH)


class _Fleet:
    """Does the work in each repository. A failure is reported, and stops no other task."""

    def __init__(
        self,
        settings: Settings,
        asked: Application,
        redactor: Redactor,
        publisher: Publisher | None,
    ) -> None:
        self.counts: Counter[str] = Counter()
        self._failed: set[str] = set()
        self._settings = settings
        self._asked = asked
        self._redactor = redactor
        self._publisher = publisher
        self._slots = trio.CapacityLimiter(_REPOSITORIES_AT_ONCE)

    async def apply_to(self, location: str, branches: dict[str, list[_Change]]) -> None:
        async with self._slots:
            with self._reporting([change for changes in branches.values() for change in changes]):
                git = await open_repository(self._settings, location)
                for changes in branches.values():
                    with self._reporting(changes):
                        await self._make_branch(git, changes)

    async def _make_branch(self, git: Git, changes: list[_Change]) -> None:
        if not (base := changes[0].entry.outcome.commit):
            raise TriodeError("it did not run on a commit, so apply its diff.patch yourself")
        branch = await Branch(git, changes[0].branch, base).load()
        on_it: list[tuple[_Change, str | None]] = []  # Each with its commit, if that is new.
        for change in changes:
            with self._reporting([change]):
                on_it.append((change, branch.tip if await _add(branch, change) else None))
        for each in () if self._asked.dry_run else branch.with_submodules():
            await each.save()
        for change, commit in on_it:
            self._say_committed(change, commit, git.folder)
        if on_it and self._publisher and not self._asked.dry_run:
            published = [change for change, _ in on_it]
            with self._reporting(published):
                await self._publish(self._publisher, branch, published)

    def _say_committed(self, change: _Change, commit: str | None, folder: Path) -> None:
        outcome = change.entry.outcome
        done = "would be committed" if self._asked.dry_run else "committed"
        self.counts[done := done if commit else "already committed"] += 1
        which = f" as {commit[:10]}" if commit and not self._asked.dry_run else ""
        echo(f"{outcome.id}: {done}{which} on {change.branch} in {folder}")
        for warning in outcome.flags + outcome.warnings:
            echo(f"{outcome.id}: warning: {warning}", err=True)

    async def _publish(self, publisher: Publisher, branch: Branch, changes: list[_Change]) -> None:
        for change in changes:
            if self._redactor.redact(added := added_text(change.entry.read(DIFF))) != added:
                raise TriodeError(
                    f"{branch.name} is not pushed, since the diff of {change.entry.outcome.id} "
                    "adds what looks like a secret; read it, and push it yourself if it is none"
                )
        more = f", and {humanize.count(len(changes) - 1, 'more change')}" * (len(changes) > 1)
        # An earlier command may have made the commits, with a `--message` of its own.
        message = changes[0].message if self._asked.message else await branch.first_subject()
        title = one_line(message.partition("\n")[0], 200) + more
        body = _description([change.entry.outcome for change in changes])
        for each in branch.with_submodules():
            base = changes[0].base if each is branch else None
            name = changes[0].entry.outcome.repo if each is branch else None
            async for done in publisher.publish(
                each, PullRequest(title, body, base, self._asked.draft)
            ):
                echo(f"{name or each.git.folder}: {done}")

    @contextmanager
    def _reporting(self, changes: list[_Change]) -> Iterator[None]:
        try:
            yield
        except (TriodeError, OSError) as error:
            self._failed.update(ids := [change.entry.outcome.id for change in changes])
            self.counts["failed"] = len(self._failed)
            echo(f"{some(ids)}: error: {self._redactor.redact(str(error))}", err=True)


async def _add(branch: Branch, change: _Change) -> bool:
    outcome = change.entry.outcome
    if outcome.commit != branch.base:
        raise TriodeError(
            f"it starts from another commit than {branch.name} does; "
            "put {id} in --branch to give each task its own"
        )
    patch = change.entry.read(COMMIT_DIFF) or change.entry.read(DIFF)
    if not patch.startswith(b"diff --git "):
        raise TriodeError(f"{outcome.folder}/{DIFF} is missing, or is not a diff")
    return await branch.add(Commit(outcome.id, patch, change.message))


def _description(outcomes: list[Outcome]) -> str:
    """What a model wrote is in code blocks, so it cannot mention people or close issues."""
    parts = ["Made by `triode batch`."]
    room = _BODY_BYTES // len(outcomes)
    for o in outcomes:
        facts = [f"Task: {o.id}", f"Model: {o.model}", f"Check: {'passed' if o.passed else 'none'}"]
        text = "\n".join([*facts, *(f"Flagged: {flag}" for flag in o.flags), "", o.answer])
        parts.append(fenced(clip(text.strip(), room), "text"))
    return "\n\n".join(parts) + "\n"
