"""A client's own access to the server's files. It is the user's, so no sandbox applies."""

from typing import Literal

from triode.pipeline.protocol.base import Empty, Notification, Request, Result, WireStruct


class PathRequest(Request[Result]):
    path: str  # Absolute.


class FileContent(WireStruct):
    data_base64: bytes


class ReadFile(PathRequest[FileContent]):
    method = "fs/readFile"


class WriteFile(PathRequest[Empty]):
    method = "fs/writeFile"
    data_base64: bytes


class CreateDirectory(PathRequest[Empty]):
    method = "fs/createDirectory"
    recursive: bool = True


class Metadata(WireStruct):
    is_directory: bool
    is_file: bool
    is_symlink: bool
    created_at_ms: int  # 0 where the system does not say.
    modified_at_ms: int
    size_bytes: int | None


class GetMetadata(PathRequest[Metadata]):
    method = "fs/getMetadata"


class Entry(WireStruct):
    file_name: str
    is_directory: bool
    is_file: bool


class Entries(WireStruct):
    entries: tuple[Entry, ...]


class ReadDirectory(PathRequest[Entries]):
    method = "fs/readDirectory"


class Remove(PathRequest[Empty]):
    method = "fs/remove"
    recursive: bool = True
    force: bool = True  # A missing path is no error.


class Copy(Request[Empty]):
    method = "fs/copy"
    source_path: str
    destination_path: str
    recursive: bool = False


class Watched(WireStruct):
    path: str


class Watch(PathRequest[Watched]):
    """Watches a file, or what lies directly in a folder. It need not exist yet."""

    method = "fs/watch"
    watch_id: str


class Unwatch(Request[Empty]):
    method = "fs/unwatch"
    watch_id: str


class Changed(Notification):
    method = "fs/changed"
    watch_id: str
    changed_paths: tuple[str, ...]


class FoundFile(WireStruct, rename=None):
    root: str
    path: str  # From `root`.
    file_name: str
    match_type: Literal["file", "directory"]
    score: int  # Higher is better.
    indices: tuple[int, ...]  # Where the query's letters are in `path`.


class FoundFiles(WireStruct):
    files: tuple[FoundFile, ...]


class FuzzyFileSearch(Request[FoundFiles]):
    """The best matches first. An empty query lists the folder afresh."""

    method = "fuzzyFileSearch"
    query: str
    roots: tuple[str, ...]
    thread_id: str | None = None  # Ours: if it is on another machine, its folder is searched.
