"""A thread's file changes: seeing them, and going back through them."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from triode.actors.config.load import load_settings
from triode.actors.secrets import Secrets
from triode.actors.server.connection import Connection
from triode.actors.server.methods import handles
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.items import UserMessage
from triode.pipeline.protocol.requests import Page, TurnDiff
from triode.pipeline.transcript import edits, records


@handles(requests.ThreadUndo, requests.ThreadRedo, requests.ThreadRevert)
async def go_back(connection: Connection, request: requests.ThreadRequest[Any]) -> Any:
    async with connection.threads.borrow(request.thread_id, connection.launch) as loaded:
        return await loaded.call(request)


@handles(requests.ThreadDiffsList)
async def list_diffs(connection: Connection, request: requests.ThreadDiffsList) -> Page[TurnDiff]:
    store, services = connection.store, connection.threads.services
    if (loaded := connection.threads.loaded.get(request.thread_id)) and not loaded.is_stored:
        return Page(())
    prompts: dict[str, str] = {}
    with store.reading(store.find(request.thread_id)) as transcript:
        made = edits.standing(edits.edits_in(transcript))
        turn_id = ""
        for record in transcript.select(records.TurnBegan, records.Shown):
            match record:
                case records.TurnBegan(turn_id):
                    pass
                case records.Shown(UserMessage() as message):
                    prompts.setdefault(turn_id, message.text)
    diffs, secrets = [], Secrets(connection.launch.home)
    for turn in made:
        settings = load_settings(replace(connection.launch, cwd=Path(turn.workspace)))
        checkpoints = services.undo.for_workspace(settings)
        if diff := await checkpoints.diff(turn.before, turn.after):
            secrets.configure(settings)
            await secrets.prepare()
            diff = secrets.redactor.redact(diff)
            diffs.append(TurnDiff(turn.turn_id, prompts.get(turn.turn_id, ""), diff))
    return Page(tuple(diffs))
