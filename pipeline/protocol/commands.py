"""A program that a client runs in the sandbox, outside any thread."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from triode.pipeline.protocol.base import Empty, Notification, Request, WireStruct
from triode.pipeline.protocol.threads import SandboxPolicy

TIMED_OUT = 124
Stream = Literal["stdout", "stderr"]


class CommandResult(WireStruct):
    """Past the cap, output keeps its head and tail. What was streamed is left out."""

    exit_code: int
    stdout: str
    stderr: str
    denial: str | None = None  # Ours: what the sandbox blocked, if that seems to be why it failed.


class TerminalSize(WireStruct):
    rows: Annotated[int, Meta(gt=0, lt=2**16)]
    cols: Annotated[int, Meta(gt=0, lt=2**16)]


class CommandExec(Request[CommandResult]):
    """Answered once the whole process tree is dead. It dies with the connection at the latest."""

    method = "command/exec"
    command: tuple[str, ...]
    cwd: str | None = None
    env: dict[str, str | None] = {}  # None unsets.
    sandbox_policy: SandboxPolicy | None = None
    permission_profile: str | None = None
    config: dict[str, Any] = {}  # Ours: as for a thread.
    granted_paths: tuple[str, ...] = ()  # Ours: as if the user had approved writing there.
    timeout_ms: int = 10_000
    disable_timeout: bool = False
    output_bytes_cap: int = 2**20
    disable_output_cap: bool = False
    process_id: str | None = None  # The client's own name for it, which all below need.
    tty: bool = False
    size: TerminalSize | None = None
    stream_stdin: bool = False
    stream_stdout_stderr: bool = False


class CommandOutput(Notification):
    method = "command/exec/outputDelta"
    process_id: str
    stream: Stream
    delta_base64: bytes
    cap_reached: bool


class CommandWrite(Request[Empty]):
    method = "command/exec/write"
    process_id: str
    delta_base64: bytes = b""
    close_stdin: bool = False


class CommandResize(Request[Empty]):
    method = "command/exec/resize"
    process_id: str
    size: TerminalSize


class CommandTerminate(Request[Empty]):
    method = "command/exec/terminate"
    process_id: str
