"""The messages that import another agent's set-up."""

from typing import Any, Literal

from triode.pipeline.protocol.base import Notification, Request, WireStruct

ItemType = Literal[
    "AGENTS_MD",
    "CONFIG",
    "SKILLS",
    "PLUGINS",
    "MCP_SERVER_CONFIG",
    "SUBAGENTS",
    "HOOKS",
    "COMMANDS",
    "MEMORY",
    "SESSIONS",
]


class ImportItem(WireStruct):
    """All that there is to import of one type, for the user's home or for the project at `cwd`."""

    item_type: ItemType
    description: str = ""
    cwd: str | None = None
    details: dict[str, Any] | None = None  # The names of its parts. A client may leave some out.


class Detected(WireStruct):
    items: tuple[ImportItem, ...]


class ImportDetect(Request[Detected]):
    method = "externalAgentConfig/detect"
    include_home: bool = False
    cwds: tuple[str, ...] = ()
    migration_source: str | None = None  # "claude-code", which is the default, or "codex".


class ImportStarted(WireStruct):
    import_id: str


class Import(Request[ImportStarted]):
    """It copies no keys, and replaces nothing. `ImportCompleted` follows the response."""

    method = "externalAgentConfig/import"
    migration_items: tuple[ImportItem, ...]
    migration_source: str | None = None
    provider_id: str | None = None


class Success(WireStruct):
    item_type: ItemType
    cwd: str | None = None
    source: str | None = None
    target: str | None = None
    title: str | None = None


class Failure(WireStruct):
    item_type: ItemType
    message: str
    cwd: str | None = None
    source: str | None = None
    failure_stage: str = "import"


class TypeResult(WireStruct):
    item_type: ItemType
    successes: tuple[Success, ...]
    failures: tuple[Failure, ...]


class ImportCompleted(Notification):
    method = "externalAgentConfig/import/completed"
    import_id: str
    item_type_results: tuple[TypeResult, ...]


class HistoryAdd(Request[ImportStarted]):
    """For an import that the client carried out itself."""

    method = "externalAgentConfig/import/recordHistory"
    provider_id: str
    item_type_results: tuple[TypeResult, ...]


class PastImport(WireStruct):
    import_id: str
    provider_id: str | None
    completed_at_ms: int
    successes: tuple[Success, ...]
    failures: tuple[Failure, ...]


class PastImports(WireStruct):
    data: tuple[PastImport, ...]
    connectors: tuple[()] = ()


class HistoryRead(Request[PastImports]):
    """The latest first."""

    method = "externalAgentConfig/import/readHistories"
