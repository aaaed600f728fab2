"""Writing hooks, and reading what they were told."""

import json
import shlex

from tests.support.trees import write


def hook(command, matcher=None, **fields):
    return {"matcher": matcher, "hooks": [{"type": "command", "command": command, **fields}]}


def answering(matcher=None, **answer):
    return hook(f"printf %s {shlex.quote(json.dumps(answer))}", matcher)


def specific(matcher=None, **fields):
    return answering(matcher, hookSpecificOutput=fields)


def write_hooks(folder, **events):
    table = {name: each if isinstance(each, list) else [each] for name, each in events.items()}
    write(folder / "hooks.json", {"hooks": table})


class Recorder:
    def __init__(self, harness):
        self._home = harness.home
        self.hook = hook('cat >> "$TRIODE_HOOK_DATA/told.jsonl"')

    def told(self, event=None):
        files = self._home.glob("hook-data/*/told.jsonl")
        lines = [line for file in files for line in file.read_text().splitlines()]
        return [each for each in map(json.loads, lines) if event in (None, each["hook_event_name"])]
