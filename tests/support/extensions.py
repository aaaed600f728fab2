"""Writes skills, plugins and hooks for tests, and reads the input that hooks received."""

import json
import shlex

from tests.support.model import call
from tests.support.trees import write


def skill(folder, name, description="Does a thing.", fields=""):
    text = f"---\nname: {name}\ndescription: {description}\n{fields}---\nBODY OF {name}\n"
    return write(folder / name / "SKILL.md", text)


def plugin(root, name="kitchen", **manifest):
    fields = {"name": name, "version": "1.0", "description": "Cooks.", **manifest}
    write(root / ".codex-plugin/plugin.json", fields)
    skill(root / "skills", "soup", "Makes soup.")
    return root


def hook_file(command, event="UserPromptSubmit"):
    return {"hooks": {event: [{"hooks": [{"type": "command", "command": command}]}]}}


def use(tool, **arguments):
    """A call of a tool that is found by searching."""
    return call("call_tool", name=tool, arguments=arguments)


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

    def inputs(self, event=None):
        files = self._home.glob("hook-data/*/told.jsonl")
        lines = [line for file in files for line in file.read_text().splitlines()]
        return [each for each in map(json.loads, lines) if event in (None, each["hook_event_name"])]
