"""Writes skills and plugins for tests."""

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
