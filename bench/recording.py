"""A model's replies as text, and the placeholders that make them fit another run.

A line `@@reply` begins each reply. Within one, `@@say` begins a message, `@@call NAME` the JSON
arguments of a function, and `@@freeform NAME` the input of a freeform tool.
"""

import re
from pathlib import Path

from bench import script
from bench.model import tool_outputs
from bench.workload import check

REPLY = "@@reply\n"
BYTES_PER_TOKEN = 4
_ITEM = re.compile(r"^@@(say|call|freeform)(?: (\S+))?\n", re.MULTILINE)
# What tools' results name differently in each run. triode's session ids count from 1 every time.
_VARYING = {
    "session": re.compile(r"session[ _]id\W+(\d{4,})", re.IGNORECASE),
    "spill": re.compile(r"/[\w./-]+/spill/[\w-]+\.log"),
}
_PLACEHOLDER = re.compile(r"\{\{(?:workspace|(?:session|spill)-\d+)\}\}")


def replies(recording: str) -> list[str]:
    return re.split(f"^{REPLY}", recording, flags=re.MULTILINE)[1:]


def placeholders(workspace: Path, request: bytes) -> dict[str, str]:
    """Each one's value in this run. `{{spill-1}}` is the newest spill file, and so on back."""
    values = {"{{workspace}}": str(workspace)}
    results = "\n".join(tool_outputs(request).values())
    for kind, pattern in _VARYING.items():
        newest_first = dict.fromkeys(reversed(pattern.findall(results)))
        values |= {f"{{{{{kind}-{age}}}}}": value for age, value in enumerate(newest_first, 1)}
    return values


def filled_in(text: str, values: dict[str, str]) -> str:
    for placeholder in _PLACEHOLDER.findall(text):
        check(placeholder in values, f"no tool's result gave a value for {placeholder}")
    return _PLACEHOLDER.sub(lambda found: values[found[0]], text)


def encode(text: str, number: int, request: bytes) -> script.Reply:
    """The reply with this number, which answers `request`."""
    _, *parts = _ITEM.split(text)
    items = []
    for position, (kind, name, body) in enumerate(zip(*[iter(parts)] * 3, strict=True)):
        item_id, body = f"{number}_{position}", body.removesuffix("\n")
        if kind == "say":
            items.append(script.message(f"msg_{item_id}", body))
        else:
            make = script.function_call if kind == "call" else script.freeform_call
            items.append(make(f"call_{item_id}", name, body))
    read, written = len(request) // BYTES_PER_TOKEN, len(text) // BYTES_PER_TOKEN
    usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    return script.reply(*items, usage=usage)
