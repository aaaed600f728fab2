"""Finding one thread among 10,000, and one file among 100,000."""

import uuid

from bench.client import Client
from bench.harness import Harness, timed
from bench.script import answer, echo, stream
from bench.workload import Row, Workload, check
from bench.workloads.growth import LARGE_REPOSITORY_FILES
from bench.workloads.terminal import Pty, opened

THREADS = 10_000
EXCHANGES = 10


def thread_list(harness: Harness) -> list[float]:
    replies = [*(stream(100, echo(n), per_write=100) for n in range(EXCHANGES)), answer()]
    with (
        harness.in_one_home() as harness,
        harness.app_server(replies, harness.repository()) as client,
    ):
        client.finish_turns(client.start_turns(client.start_threads(1)))
        [original] = harness.home.glob(".triode/threads/*.jsonl")
        text = original.read_text()
        for number in range(1, THREADS):
            copy = original.with_stem(str(uuid.UUID(int=number)))
            prompt = f"Mend part{number}x."
            copy.write_text(text.replace(original.stem, copy.stem).replace("Do the work.", prompt))
        lists = [_listing(client, 25) for _ in range(2)]
        return [*lists, *(_listing(client, 1, f"word part{number}x") for number in (17, 18))]


def _listing(client: Client, expected: int, words: str = "") -> float:
    took, page = timed(client.call, "thread/list", searchTerm=words)
    check(len(page["data"]) == expected, f"{len(page['data'])} threads were listed")
    return took


def file_search(harness: Harness) -> list[float]:
    with opened(harness, files=LARGE_REPOSITORY_FILES) as pty:
        pty.wait_for(b"gpt-5.5")
        return [_suggesting(pty, b"@", b"package_5/"), _suggesting(pty, b"7", b"package_70/")]


def _suggesting(pty: Pty, key: bytes, suggestion: bytes) -> float:
    pty.watch(0.5)
    pty.forget()
    pty.write(key)
    return timed(pty.wait_for, suggestion)[0]


WORKLOADS = [
    Workload(
        "thread-list",
        thread_list,
        [
            Row(f"10,000 threads: {which} {what}", "ms")
            for what in ("list", "search")
            for which in ("first", "next")
        ],
        triode_only=True,
    ),
    Workload(
        "file-search",
        file_search,
        [
            Row("100,000 files: `@` to the first suggestions", "ms"),
            Row("100,000 files: a key to its suggestions", "ms"),
        ],
        triode_only=True,
    ),
]
