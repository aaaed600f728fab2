"""Wires a `LocalWorker` together: in the command's own process, in a child, or on a Dask worker.

It is also the program that a child process runs.
"""

import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import trio
from msgspec.structs import replace

from triode.actors.batch.answers import hidden_from_model, results_to_hide
from triode.actors.batch.checkouts import open_working_copies
from triode.actors.batch.conditions import conditions_for
from triode.actors.batch.environment import Environments
from triode.actors.batch.output import known_results
from triode.actors.batch.setups import Setups
from triode.actors.config.load import find_project
from triode.actors.config.secrets import redactor_for
from triode.actors.server.connection import Connection
from triode.actors.storage.log import log_to
from triode.actors.storage.store import ThreadStore
from triode.actors.subagents.archive import Archive
from triode.actors.system.installation import keep_code
from triode.actors.system.streams import Lines, StandardInput, StandardOutput
from triode.actors.system.tuning import collect_seldom
from triode.pipeline.batch.conditions import DEFAULT_TASK_SECONDS
from triode.pipeline.batch.runs import BatchOptions, Run
from triode.pipeline.config.keys import join_key, split_key
from triode.pipeline.config.layers import dotted_values
from triode.pipeline.config.schema import Project
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.base import Transport
from triode.pipeline.protocol.handshake import caller_from
from triode.pipeline.redaction import Redactor
from triode.ui.api.agent import open_agent_for
from triode.ui.batch.environment import WorkingCopy
from triode.ui.batch.phases import LocalWorker
from triode.ui.batch.remote import serve_batch

_ROOTS = "sandbox_workspace_write.writable_roots"


@asynccontextmanager
async def open_local_worker(options: BatchOptions) -> AsyncIterator[LocalWorker]:
    own = Caller(cwd=Path.cwd(), env=dict(os.environ), shares_pauses=True)
    caller = caller_from(options.flags, own)
    # Runs work in their copies, but must not run programs from the batch's own folder either.
    caller = replace(caller, env=caller.env | {"PWD": str(caller.cwd)})

    @cache
    def configured(profile: str | None) -> Settings:
        return find_project(replace(caller, profile=profile or caller.profile))

    def list_from_flags(key: str) -> list[str]:
        """A thread's own list would replace the one from the flags, so it has to repeat it."""
        return list(dict(dotted_values(caller.overrides)).get(split_key(key), ()))

    def settings_for(run: Run, copy: WorkingCopy) -> dict[str, Any]:
        config = configured(run.settings.get("profile")).config
        settings = {"max_time": config.max_time or DEFAULT_TASK_SECONDS} | run.settings
        settings["network.forward_ports"] = False  # Nobody is there to open them.
        if options.total_cost and not config.max_cost:  # Then a model with no price is refused.
            settings.setdefault("max_cost", options.total_cost)
        if copy.root != copy.cwd:  # Or the sandbox would hide the rest of the copy.
            settings[_ROOTS] = [*list_from_flags(_ROOTS), str(copy.root)]
        if os.path.isdir(run.source.location):  # Its restrictions also apply to the copy.
            settings[join_key(("projects", str(copy.root), "copy_of"))] = run.source.location
        return settings

    def hiding_answers(
        run: Run, settings: dict[str, Any], needed: Iterable[Path] = ()
    ) -> dict[str, Any]:
        mode = configured(run.settings.get("profile")).config.sandbox_mode
        if settings.get("sandbox_mode", mode) == "danger-full-access":
            return settings  # Nothing can be hidden, and the summary says so.
        hidden = (*options.hidden_from_model, *results_to_hide(known_results(caller.home), caller))
        lists = hidden_from_model(run.source, hidden, caller, needed).items()
        return settings | {
            key: [*settings.get(key, list_from_flags(key)), *own] for key, own in lists
        }

    async def redactor_of(run: Run, copy: WorkingCopy | None) -> Redactor:
        """Knows what the run's thread knows. Without a copy, it knows the batch's own folder."""
        if copy is None:
            return await redactor_for(configured(None))
        settings = configured(run.settings.get("profile"))
        source = run.source.location
        project = Project(copy_of=source if os.path.isdir(source) else None)
        config = replace(settings.config, projects={str(copy.root): project})
        inside = replace(caller, cwd=copy.cwd)
        return await redactor_for(
            replace(settings, caller=inside, config=config, project_root=copy.root)
        )

    # With exec's client name, its threads are left out of the list that the terminal offers.
    async with (
        open_working_copies(caller) as copies,
        open_agent_for(caller, "triode-exec") as agent,
    ):
        transcript_of = partial(_transcript, ThreadStore(caller.home))
        assert isinstance(agent.client, Connection)  # The server runs in this process.
        sandboxes, setups = agent.client.threads.services.sandboxes, Setups(copies.scratch)
        environments = Environments(
            caller, options, sandboxes, copies, setups, configured, settings_for, hiding_answers
        )
        yield LocalWorker(
            agent,
            environments.open,
            transcript_of,
            redactor_of,
            hiding_answers,
            partial(conditions_for, caller),
        )


async def work(transport: Transport) -> None:
    """Serves a batch at the other end of `transport`."""
    await serve_batch(transport, open_local_worker)


def _transcript(store: ThreadStore, thread_id: str) -> bytes:
    """The thread's transcript and then its sub-agents', with images, to be read anywhere."""
    try:
        own = store.blobs.restore(store.find(thread_id).read_bytes())
        return own + Archive(store.home, thread_id, ephemeral=False).joined()
    except (OSError, TriodeError):
        return b""


if __name__ == "__main__":
    collect_seldom()
    keep_code()
    log_to(Caller(cwd=Path.cwd(), env=dict(os.environ)).home)
    trio.run(work, Lines(StandardInput(), StandardOutput(1), float("inf")))
