"""What triode's features add to a step or a turn: MCP, hooks, large patches and undo."""

import json
import random
import shutil
import sys
from pathlib import Path

from bench.harness import Harness, check_echoes, timed
from bench.script import answer, call, command, patch, reply
from bench.workload import Row, Workload, check
from bench.workloads.steps import REPOSITORY_FILES, STEPS, echo_steps

MCP_SERVER = Path(__file__).parents[1] / "mcp_server.py"
LONG_FILE_LINES, HUNKS = 200_000, 2000
NEW_FILES, NEW_FILE_LINES = 500, 200
UNDONE_FILES = 1000


def mcp(harness: Harness) -> list[float]:
    program = f'command = "{sys.executable}", args = ["-IS", "{MCP_SERVER}"]'
    calls = [call(f"call_{n}", "mcp__bench__echo", number=n) for n in range(STEPS)]
    harness = harness.configured(f"mcp_servers.bench = {{{program}}}")
    run = harness.exec([*map(reply, calls)], harness.repository())
    check_echoes(run.conversation, range(STEPS))
    return [(run.conversation.arrivals[1] - run.started) * 1e3, run.step_ms]


def hooks(harness: Harness) -> list[float]:
    group = '[{hooks = [{type = "command", command = "echo >> $TRIODE_HOOK_DATA/log"}]}]'
    harness = harness.configured(f"hooks.PreToolUse = {group}", f"hooks.PostToolUse = {group}")
    with harness.in_one_home() as harness:
        run = echo_steps(harness, REPOSITORY_FILES)
        logged = sum(log.stat().st_size for log in harness.scratch.glob("**/hook-data/*/log"))
    check(logged == 2 * STEPS, "some hooks did not run")
    return [run.step_ms]


def large_patches(harness: Harness) -> list[float]:
    folder = harness.repository() / "patched"
    folder.mkdir()
    old, new, hunks = _scattered_changes()
    (folder / "long.py").write_text(old)
    body = "+a line of a new file\n" * NEW_FILE_LINES
    additions = "".join(f"*** Add File: patched/{number}\n{body}" for number in range(NEW_FILES))
    changes = (f"*** Update File: patched/long.py\n{hunks}", additions)
    texts = (f"*** Begin Patch\n{change}*** End Patch" for change in changes)
    calls = [patch(f"call_{number}", text) for number, text in enumerate(texts)]
    try:
        run = harness.exec([reply(command("first", "true")), *map(reply, calls)], folder.parent)
        check((folder / "long.py").read_text() == new, "the file is not as patched")
        added = [file.read_text() for file in folder.glob("[0-9]*")]
        check(added == [body.replace("+", "")] * NEW_FILES, "the new files are not as patched")
    finally:
        shutil.rmtree(folder)
    return [seconds * 1e3 for seconds in run.conversation.steps[1:]]


def _scattered_changes() -> tuple[str, str, str]:
    """A file in which most lines repeat, as in real code; the same changed; and the hunks."""
    dice, common = random.Random(0), ["\n", "    }\n", "    return result\n"]
    old = [dice.choice(common) if n % 4 else f"item_{n} = 0\n" for n in range(LONG_FILE_LINES)]
    new, hunks = old.copy(), []
    for n in range(48, LONG_FILE_LINES, LONG_FILE_LINES // HUNKS):
        new[n] = f"item_{n} = 1\n"
        hunks.append(f"@@\n {old[n - 2]} {old[n - 1]}-{old[n]}+{new[n]} {old[n + 1]}")
    return "".join(old), "".join(new), "".join(hunks)


def undo(harness: Harness) -> list[float]:
    cwd = harness.repository(REPOSITORY_FILES)
    files = [cwd / f"package_{n // 100}/module_{n}.py" for n in range(UNDONE_FILES)]
    original = [file.read_bytes() for file in files]
    edit = "for file in package_?/*.py; do echo edited >> $file; done"
    with harness.app_server([reply(command("call", edit)), answer()], cwd) as client:
        [thread] = client.start_threads(1)
        client.finish_turns(client.start_turns([thread]))
        closing = harness.ms_since_last_response()
        took, result = timed(client.call, "thread/undo", threadId=thread)
    check(len(result["restored"]) == UNDONE_FILES, f"undo gave {json.dumps(result)[:200]}")
    check([file.read_bytes() for file in files] == original, "the files are not as they were")
    return [closing, took]


WORKLOADS = [
    Workload(
        "mcp",
        mcp,
        [Row("MCP: launch to the first call's result", "ms"), Row("Step with an MCP call", "ms")],
        triode_only=True,
    ),
    Workload("hooks", hooks, [Row("Step with two hooks", "ms")], triode_only=True),
    Workload(
        "large-patch",
        large_patches,
        [
            Row("Patch of 2,000 hunks to 200,000 lines", "ms"),
            Row("Patch that adds 500 files", "ms"),
        ],
        triode_only=True,
    ),
    Workload(
        "undo",
        undo,
        [Row("1,000 files changed: the turn's end", "ms"), Row("1,000 files changed: undo", "ms")],
        triode_only=True,
    ),
]
