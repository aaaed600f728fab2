"""Requests about the places where a thread's commands and edits can run."""

from typing import Any, Literal

from triode.pipeline.protocol.base import Empty, Request, WireStruct
from triode.pipeline.protocol.diffs import CommitCreate, ThreadDiffsPart, WorkingTreeDiffRead
from triode.pipeline.protocol.files import FuzzyFileSearch
from triode.pipeline.protocol.notifications import ThreadEvent
from triode.pipeline.protocol.requests import ThreadDiffsList
from triode.pipeline.protocol.settings import BranchRead, FilesList

# For a thread on another machine, each of these is about its folder there.
FolderRequest = WorkingTreeDiffRead | CommitCreate | BranchRead | FuzzyFileSearch | FilesList


class ForMachine(Request[Any]):
    """Within the server: the thread's session is to have this answered on its other machine."""

    request: FolderRequest | ThreadDiffsList | ThreadDiffsPart


class EnvironmentAdd(Request[Empty]):
    """Defines one for this client. The address is ssh://[user@]host[:port][/folder]."""

    method = "environment/add"
    environment_id: str
    exec_server_url: str
    connect_timeout_ms: int | None = None


class ShellInfo(WireStruct):
    name: str
    path: str


class EnvironmentInfo(WireStruct):
    shell: ShellInfo
    cwd: str | None  # A file: URL.


class EnvironmentInfoRead(Request[EnvironmentInfo]):
    """It connects, or pulls the image, and so also tells whether the environment works."""

    method = "environment/info"
    environment_id: str


class EnvironmentStatus(WireStruct):
    status: Literal["ready", "pending", "disconnected", "unknown"]
    error: str | None = None


class EnvironmentStatusRead(Request[EnvironmentStatus]):
    """As the loaded threads have found it. It opens no connection."""

    method = "environment/status"
    environment_id: str


class EnvironmentConnected(ThreadEvent):
    method = "thread/environment/connected"
    environment_id: str


class EnvironmentDisconnected(ThreadEvent):
    method = "thread/environment/disconnected"
    environment_id: str
    error: str = ""  # Ours
