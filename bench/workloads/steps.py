"""The time between a response that calls tools and the next request, through `exec`."""

from statistics import median

from bench.harness import Exec, Harness, check_echoes
from bench.script import call, command, echo, patch, reply
from bench.workload import Row, Workload, check

REPOSITORY_FILES = 2000
STEPS = 40
HISTORY_RESULTS = 200
PATCHED_LINES = 5000
PARALLEL_COMMANDS = 16
PARALLEL_ROUNDS = 7
FLOOD_BYTES = 500_000_000


def echo_steps(harness: Harness, files: int) -> Exec:
    replies = [reply(harness.echo(number)) for number in range(STEPS)]
    run = harness.exec(replies, harness.repository(files))
    check_echoes(run.conversation, range(STEPS))
    return run


def step(harness: Harness) -> list[float]:
    idle = harness.exec([], harness.repository(REPOSITORY_FILES))
    run = echo_steps(harness, REPOSITORY_FILES)
    cpu_per_step = (run.cpu_seconds - idle.cpu_seconds) / STEPS
    return [run.step_ms, cpu_per_step * 1e3]


def history(harness: Harness) -> list[float]:
    calls = [
        harness.agent.command(f"old_{number}", f"echo {number}; seq 1000 | paste - - - - -")
        for number in range(HISTORY_RESULTS)
    ]
    filling = [reply(*calls[start : start + 10]) for start in range(0, len(calls), 10)]
    steps = [reply(harness.echo(number)) for number in range(STEPS)]
    conversation = harness.exec(filling + steps, harness.repository(REPOSITORY_FILES)).conversation
    check_echoes(conversation, range(STEPS))
    kept = sum("499\t500" in output for output in conversation.outputs.values())
    check(kept == HISTORY_RESULTS, f"only {kept} results are in the history")
    return [median(conversation.steps[-STEPS:]) * 1e3]


def patches(harness: Harness) -> list[float]:
    file = harness.repository(REPOSITORY_FILES) / "large.py"
    lines = [f"value_{number} = 0\n" for number in range(PATCHED_LINES)]
    file.write_text("".join(lines))
    replies = []
    for number in range(100, PATCHED_LINES, PATCHED_LINES // STEPS):
        old, lines[number] = lines[number], f"value_{number} = 1\n"
        change = f"*** Update File: {file.name}\n@@\n-{old}+{lines[number]}"
        replies.append(reply(patch(f"call_{number}", f"*** Begin Patch\n{change}*** End Patch\n")))
    try:
        run = harness.exec(replies, file.parent)
        check(file.read_text() == "".join(lines), "the file is not as patched")
    finally:
        file.unlink()
    return [run.step_ms]


def cells(harness: Harness) -> list[float]:
    """The two kinds of step take turns, so that a busy machine slows both alike."""
    replies = []
    for number in range(0, 2 * STEPS, 2):
        cmd = f"echo ran-$(({number}+1))-times"
        source = f"text((await tools.exec_command({{cmd: {cmd!r}}})).output)"
        replies += reply(call(f"call_{number}", "exec", input=source)), reply(echo(number + 1))
    arguments = ["exec", "--json", "-c", "code_mode=true", "hi"]
    conversation = harness.run(arguments, replies, harness.repository()).conversation
    check_echoes(conversation, range(2 * STEPS))
    scripted, direct = (median(conversation.steps[start::2]) for start in (0, 1))
    return [(scripted - direct) * 1e3]


def parallel(harness: Harness) -> list[float]:
    numbers = range(PARALLEL_COMMANDS * PARALLEL_ROUNDS)
    rounds = [numbers[start::PARALLEL_ROUNDS] for start in range(PARALLEL_ROUNDS)]
    run = harness.exec(
        [reply(*map(harness.echo, batch), seconds=0) for batch in rounds], harness.repository()
    )
    check_echoes(run.conversation, numbers)
    return [run.step_ms]


def flood(harness: Harness) -> list[float]:
    cmd = f"yes 'a line from a noisy build' | head -c {FLOOD_BYTES} && echo ran-$((1))-times"
    run = harness.exec([reply(command("call_0", cmd))], harness.repository())
    check_echoes(run.conversation, [0])
    return [run.conversation.steps[0] * 1e3, run.peak_mb]


WORKLOADS = [
    Workload(
        "step",
        step,
        [Row("Step with one `echo`", "ms"), Row("CPU per step", "ms")],
        with_pi=True,
    ),
    Workload("history", history, [Row("Step after 200 results of 4 KB", "ms")], with_pi=True),
    Workload("patch", patches, [Row("One-line patch to a 5,000-line file", "ms")]),
    Workload("cell", cells, [Row("What a cell adds to a step", "ms")], triode_only=True),
    Workload("parallel", parallel, [Row("16 parallel commands", "ms")], with_pi=True),
    Workload(
        "flood",
        flood,
        [
            Row("500 MB of output: time", "ms"),
            Row("500 MB of output: memory", "MB"),
        ],
    ),
]
