"""Opening and closing a connection, and the requests about the server itself."""

import os
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from triode.pipeline.config.settings import Caller
from triode.pipeline.protocol.base import Empty, Request, WireStruct


class ClientInfo(WireStruct):
    name: str
    version: str


class Capabilities(WireStruct):
    experimental_api: bool = False
    opt_out_notification_methods: tuple[str, ...] = ()


class CallerInfo(WireStruct):
    """Ours: the folder and flags with which a front end was started."""

    cwd: str
    overrides: dict[str, Any] = {}
    profile: str | None = None
    ignore_user_config: bool = False
    ignore_rules: bool = False
    strict_config: bool = False
    # As `env -0` prints it, since it need not be text. If given, it replaces the server's own.
    environment: bytes | None = None
    umask: Annotated[int, Meta(ge=0, le=0o777)] | None = None
    # Its turns and their background jobs end with the connection.
    stays_to_the_end: bool = False


class Initialized(WireStruct):
    user_agent: str
    server_info: ClientInfo
    codex_home: str
    platform_family: str
    platform_os: str
    build: str | None = None  # Ours. It tells apart installations of one version.


class Initialize(Request[Initialized]):
    method = "initialize"
    client_info: ClientInfo
    capabilities: Capabilities = Capabilities()
    caller: CallerInfo | None = None


class ConnectionClose(Request[Empty]):
    """Ours: answered once all that ends with the connection has ended."""

    method = "connection/close"


class ServerStatus(WireStruct):
    pid: int
    version: str
    clients: int  # Besides the one that asks.
    threads: int
    busy_threads: tuple[str, ...]  # Those with a turn or a background job.


class ServerStatusRead(Request[ServerStatus]):
    """Ours. It and `ServerStop` must stay as they are, so that any version can stop any other."""

    method = "server/status/read"


class FeedbackSaved(WireStruct):
    saved_path: str
    thread_id: str


class FeedbackSave(Request[FeedbackSaved]):
    """Writes a new ZIP file with a report of a problem. Nothing is sent anywhere."""

    method = "feedback/save"
    save_path: str
    classification: str
    reason: str | None = None
    tags: dict[str, str] = {}
    thread_id: str | None = None
    include_logs: bool = False  # triode's log, the thread's transcript and `extra_log_files`.
    extra_log_files: tuple[str, ...] = ()


class ServerStop(Request[Empty]):
    """Ours: interrupts and records every turn, then hangs up."""

    method = "server/stop"


def caller_info(caller: Caller, stays_to_the_end: bool) -> CallerInfo:
    """A caller as it is sent to a server.

    Only this machine's daemon gets the environment, since any other address may lead to another
    machine.
    """
    # A relative home would mean another folder to the server.
    env = caller.env | ({"TRIODE_HOME": str(caller.home)} if "TRIODE_HOME" in caller.env else {})
    environment = os.fsencode("".join(f"{name}={value}\0" for name, value in env.items()))
    return CallerInfo(
        cwd=str(caller.cwd),
        overrides=caller.overrides,
        profile=caller.profile,
        ignore_user_config=caller.ignore_user_config,
        ignore_rules=caller.ignore_rules,
        strict_config=caller.strict_config,
        environment=None if caller.is_remote else environment,
        umask=caller.umask,
        stays_to_the_end=stays_to_the_end,
    )


def caller_from(info: CallerInfo, server: Caller) -> Caller:
    """The caller that a client describes.

    One with its own environment inherits nothing from the server. One without adds its flags to the
    server's.
    """
    if info.environment is not None:
        entries = (entry.partition("=") for entry in os.fsdecode(info.environment).split("\0"))
        env = {name: value for name, _, value in entries if name}
        server = Caller(cwd=server.cwd, env=env, secrets=server.secrets)
    return replace(
        server,
        cwd=server.cwd / info.cwd,
        umask=server.umask if info.umask is None else info.umask,
        overrides=server.overrides | info.overrides,
        profile=info.profile or server.profile,
        ignore_user_config=info.ignore_user_config or server.ignore_user_config,
        ignore_rules=info.ignore_rules or server.ignore_rules,
        strict_config=info.strict_config or server.strict_config,
    )
