"""A child process: reads a Starlark file on stdin, and prints the calls it makes as JSON.

The interpreter aborts its process when memory or stack run out, so it never runs in triode's.
Arguments: the file's name, then the functions that it may call.
"""

import json
import sys
from contextlib import suppress
from functools import partial
from typing import Any

MAX_MEBIBYTES = 512
_MAX_CALLS = 20_000
CPU_SECONDS = 2
INVALID_FILE = 3  # The exit code when standard error says what is wrong with the file.


def main(name: str, *functions: str) -> None:
    import starlark

    if sys.platform != "win32":  # There the parent's deadline is the only limit.
        _limit("RLIMIT_CORE", 0)
        _limit("RLIMIT_AS", MAX_MEBIBYTES * 2**20)
        _limit("RLIMIT_CPU", CPU_SECONDS)
    calls: list[dict[str, Any]] = []

    def record(function: str, /, *positional: Any, **named: Any) -> None:
        if len(calls) == _MAX_CALLS:
            raise ValueError(f"a file may make at most {_MAX_CALLS:,} rules")
        calls.append({"function": function, "positional": positional, "named": named})

    module = starlark.Module()
    for function in functions:
        module.add_callable(function, partial(record, function))
    dialect = starlark.Dialect.extended()
    dialect.enable_f_strings = True
    try:
        program = starlark.parse(name, sys.stdin.buffer.read().decode(), dialect)
        starlark.eval(module, program, starlark.Globals.standard())
    except starlark.StarlarkError as error:
        print(error, file=sys.stderr)
        sys.exit(INVALID_FILE)
    json.dump(calls, sys.stdout)


def _limit(kind: str, value: int) -> None:
    import resource

    # macOS has no limit on memory, and a limit that is lower already cannot be raised.
    with suppress(ValueError):
        resource.setrlimit(getattr(resource, kind), (value, value))


if __name__ == "__main__":
    main(*sys.argv[1:])
