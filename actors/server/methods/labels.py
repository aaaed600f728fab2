"""Requests that put threads in sections, and keep a client's own data with them."""

import time
from collections.abc import Callable
from functools import partial

import trio
from msgspec import UNSET
from msgspec.structs import asdict, replace

from triode.actors.server.connection import Connection, Handlers
from triode.actors.server.methods.threads import read
from triode.actors.storage.labels import Labels, change_labels, read_labels
from triode.actors.system.clock import new_id
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import labels as protocol
from triode.pipeline.protocol.base import Empty, Result
from triode.pipeline.protocol.requests import Page, ThreadRead, ThreadResult
from triode.pipeline.protocol.threads import GitInfo, Section


async def list_sections(connection: Connection, _: object) -> Page[Section]:
    return Page(tuple(read_labels(connection.caller.home).sections.values()))


async def create_section(
    connection: Connection, request: protocol.SectionCreate
) -> protocol.SectionResult:
    section = Section(new_id(), _name(request.name), request.appearance)
    await _change(connection, lambda labels: labels.sections.update({section.id: section}))
    return protocol.SectionResult(section)


async def update_section(
    connection: Connection, request: protocol.SectionUpdate
) -> protocol.SectionResult:
    def update(labels: Labels) -> Section:
        before = _own_section(labels, request.section_id)
        appearance = before.appearance if request.appearance is UNSET else request.appearance
        labels.sections[before.id] = Section(before.id, _name(request.name), appearance)
        return labels.sections[before.id]

    return protocol.SectionResult(await _change(connection, update))


async def delete_section(connection: Connection, request: protocol.SectionDelete) -> Empty:
    def delete(labels: Labels) -> list[str]:
        del labels.sections[_own_section(labels, request.section_id).id]
        for thread_id in (members := labels.members(request.section_id)):
            del labels.placed[thread_id]
        return members

    for thread_id in await _change(connection, delete):
        connection.server.broadcast(protocol.SectionChanged(thread_id, None))
    return Empty()


async def move_thread(connection: Connection, request: protocol.SectionMove) -> Empty:
    def move(labels: Labels) -> None:
        labels.placed.pop(request.thread_id, None)
        if request.section_id is None:
            return
        section, before = labels.section(request.section_id), request.before_thread_id
        if before and labels.placed.get(before) != section.id:
            raise TriodeError(f"{before} is not another thread of the section {section.name}")
        rows = list(labels.placed.items())
        position = rows.index((before, section.id)) if before else len(rows)
        rows.insert(position, (request.thread_id, section.id))
        labels.placed = dict(rows)

    _check_thread(connection, request.thread_id)
    await _change(connection, move)
    connection.server.broadcast(protocol.SectionChanged(request.thread_id, request.section_id))
    return Empty()


async def update_metadata(connection: Connection, request: protocol.MetadataUpdate) -> ThreadResult:
    given = {name: value for name, value in asdict(request.git_info).items() if value is not UNSET}

    def update(labels: Labels) -> None:
        before = labels.git.get(request.thread_id, GitInfo())
        labels.git[request.thread_id] = replace(before, **given)

    _check_thread(connection, request.thread_id)
    await _change(connection, update)
    return await read(connection, ThreadRead(request.thread_id))


async def attach(connection: Connection, request: protocol.AttachmentAdd) -> protocol.Attached:
    def add(labels: Labels) -> protocol.Attached:
        attachments = labels.attachments.setdefault(request.thread_id, [])
        if existing := next(filter(request.names, attachments), None):
            return protocol.Attached(existing, "existing")
        identity = request.attachment_type, request.identity_key
        attachments.append(
            protocol.Attachment(new_id(), *identity, request.payload, int(time.time()))
        )
        return protocol.Attached(attachments[-1], "created")

    _check_thread(connection, request.thread_id)
    if (attached := await _change(connection, add)).outcome == "created":
        connection.server.broadcast(_update_of(request.thread_id, attached.attachment)("created"))
    return attached


async def detach(connection: Connection, request: protocol.AttachmentRemove) -> Empty:
    def remove(labels: Labels) -> protocol.Attachment | None:
        attachments = labels.attachments.get(request.thread_id, [])
        if found := next(filter(request.names, attachments), None):
            attachments.remove(found)
        return found

    _check_thread(connection, request.thread_id)
    if removed := await _change(connection, remove):
        connection.server.broadcast(_update_of(request.thread_id, removed)("deleted"))
    return Empty()


async def list_attachments(
    connection: Connection, request: protocol.AttachmentList
) -> Page[protocol.Attachment]:
    _check_thread(connection, request.thread_id)
    return Page(tuple(read_labels(connection.caller.home).attachments.get(request.thread_id, ())))


async def list_owners(connection: Connection, request: protocol.OwnerList) -> Page[protocol.Owner]:
    owners = (
        protocol.Owner(thread_id, connection.store.path(thread_id, archived=True).exists())
        for thread_id, attachments in read_labels(connection.caller.home).attachments.items()
        if any(map(request.names, attachments))
    )
    return Page(tuple(owner for owner in owners if request.archived in (None, owner.archived)))


async def _change(connection: Connection, change: Callable[[Labels], Result]) -> Result:
    return await trio.to_thread.run_sync(change_labels, connection.caller.home, change)


def _check_thread(connection: Connection, thread_id: str) -> None:
    if (loaded := connection.threads.loaded.get(thread_id)) is None:
        connection.store.find(thread_id)
    elif loaded.describe().ephemeral:
        raise TriodeError("nothing can be stored about an ephemeral thread")


def _own_section(labels: Labels, section_id: str) -> Section:
    if section_id == protocol.PINNED.id:
        raise TriodeError("the section Pinned cannot be changed or deleted")
    return labels.section(section_id)


def _name(written: str) -> str:
    if not 0 < len(name := " ".join(written.split())) <= 200:
        raise TriodeError("a section's name must have 1 to 200 characters")
    return name


def _update_of(thread_id: str, of: protocol.Attachment) -> "partial[protocol.AttachmentUpdated]":
    return partial(
        protocol.AttachmentUpdated, thread_id, of.id, of.attachment_type, of.identity_key
    )


HANDLERS: Handlers = {
    protocol.SectionList: list_sections,
    protocol.SectionCreate: create_section,
    protocol.SectionUpdate: update_section,
    protocol.SectionDelete: delete_section,
    protocol.SectionMove: move_thread,
    protocol.MetadataUpdate: update_metadata,
    protocol.AttachmentAdd: attach,
    protocol.AttachmentRemove: detach,
    protocol.AttachmentList: list_attachments,
    protocol.OwnerList: list_owners,
}
