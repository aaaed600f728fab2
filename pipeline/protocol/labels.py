"""What clients keep about threads beside their transcripts: sections, attachments and git facts."""

from typing import Any, Literal

from msgspec import UNSET, UnsetType

from triode.pipeline.protocol.base import Empty, Notification, Request, Result, WireStruct
from triode.pipeline.protocol.requests import Page, ThreadRequest, ThreadResult
from triode.pipeline.protocol.threads import Appearance, Section

PINNED = Section("01984de2-8f74-7c91-a3b2-5c5e937cf318", "Pinned")  # Codex's clients know this id.


class SectionList(Request[Page[Section]]):
    method = "threadSection/list"


class SectionResult(WireStruct):
    section: Section


class SectionCreate(Request[SectionResult]):
    method = "threadSection/create"
    name: str
    appearance: Appearance | None = None


class SectionUpdate(Request[SectionResult]):
    method = "threadSection/update"
    section_id: str
    name: str
    appearance: Appearance | UnsetType | None = UNSET


class SectionDelete(Request[Empty]):
    """Its threads stay, in no section."""

    method = "threadSection/delete"
    section_id: str


class SectionMove(ThreadRequest[Empty]):
    method = "thread/section/move"
    section_id: str | None
    before_thread_id: str | None = None  # Without it, the thread goes last.


class SectionChanged(Notification):
    method = "thread/section/changed"
    thread_id: str
    section_id: str | None


class GitChange(WireStruct):
    sha: str | UnsetType | None = UNSET
    branch: str | UnsetType | None = UNSET
    origin_url: str | UnsetType | None = UNSET


class MetadataUpdate(ThreadRequest[ThreadResult]):
    method = "thread/metadata/update"
    git_info: GitChange = GitChange()


class Attachment(WireStruct):
    """A client's own data on a thread, such as its pull request. The model never sees it."""

    id: str
    attachment_type: str
    identity_key: str
    payload: Any
    created_at: int


class AttachmentRequest(Request[Result]):
    attachment_type: str
    identity_key: str

    def names(self, attachment: Attachment) -> bool:
        return (attachment.attachment_type, attachment.identity_key) == (
            self.attachment_type,
            self.identity_key,
        )


class Attached(WireStruct):
    attachment: Attachment
    outcome: Literal["created", "existing"]


class AttachmentAdd(AttachmentRequest[Attached]):
    method = "thread/attachment/add"
    thread_id: str
    payload: Any


class AttachmentRemove(AttachmentRequest[Empty]):
    method = "thread/attachment/remove"
    thread_id: str


class AttachmentList(ThreadRequest[Page[Attachment]]):
    method = "thread/attachment/list"


class Owner(WireStruct):
    thread_id: str
    archived: bool


class OwnerList(AttachmentRequest[Page[Owner]]):
    method = "thread/attachmentOwner/list"
    archived: bool | None = None


class AttachmentUpdated(Notification):
    method = "thread/attachment/updated"
    thread_id: str
    attachment_id: str
    attachment_type: str
    identity_key: str
    operation: Literal["created", "deleted"]
