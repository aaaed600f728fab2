"""An exported message stays text, and stays in its place."""

import re

import pytest
from hypothesis import example, given
from markdown_it import MarkdownIt

from tests.support.fuzzing import odd_text
from triode.pipeline.protocol import items
from triode.pipeline.protocol.threads import Thread, Turn
from triode.ui.export import as_markdown
from triode.ui.markdown import sanitized

VIEWERS = [MarkdownIt("commonmark", {"maxNesting": 100}) for _ in range(2)]
VIEWERS[0].enable(["table", "strikethrough"])
for viewer in VIEWERS:
    viewer.validateLink = lambda url: True


def exported(*happened, title="t"):
    turns = (Turn("1", "completed", happened),)
    return as_markdown(Thread("t", title, "/", "cli", "0", 0, 0, name=title, turns=turns))


def command(script, **fields):
    return items.CommandExecution("c", script, "/", (items.CommandAction(script),), **fields)


@given(odd_text)
@example("<script>alert(1)</script> ![x](https://a.test/i) [x](JaVaScRiPt:alert(1))")
@example("[x]: javascript:alert(1)\n\n[x] ![x] <javascript:x> [y](javascript&amp;colon;x)")
@example("a|b\n-|-\n`x|<img src=x>`|c")
@example("## User\n\nUser\n----\n\n````\nunclosed")
@example("> " * 200 + "<script>")
def test_no_message_becomes_markup_or_another_part(text):
    said = items.UserMessage("u", (items.TextInput(text),)), items.AgentMessage("a", f"{text}.")
    document = exported(*said, command("ls"), title=text)
    for viewer in VIEWERS:
        blocks = viewer.parse(document)
        tokens = blocks + [child for block in blocks for child in block.children or ()]
        assert not {"html_block", "html_inline", "image"} & {token.type for token in tokens}
        assert not [t for t in tokens if re.match("(?i)javascript:", t.attrs.get("href", ""))]
        headings = [blocks[n + 1].content for n, t in enumerate(blocks) if t.type == "heading_open"]
        assert headings[1:] == ["User", "triode", "Command"]
        assert (blocks[-1].level, blocks[-1].content) == (0, "$ ls\n")
        assert not re.search("[\x1b\r\u202e]", viewer.render(document))


@given(odd_text)
def test_no_word_of_a_message_is_lost(text):
    source = re.sub(r'```|~~~|"|\]\(', "", text)  # An info string and a title are dropped.
    if not re.search(r"```|~~~|\]\(", source):
        assert sanitized(source).count("W") == source.count("W")


@pytest.mark.parametrize(
    "source",
    [
        "Some *stress*, **weight**, snake_case, a < b && `List<T>`, and [a link](https://a.test).",
        "- one\n- [x] two\n  - nested\n\n1. first\n\n   ```sh\n   ls <in\n   ```\n2. second",
        "```html\n<script>\n\n\t# kept\n</script>\n```",
        "| a | b |\n|---|--:|\n| `x\\|y` | [f](src/f.py#L1) |",
        "> quoted\n>\n> twice",
    ],
)
def test_ordinary_markdown_is_exported_as_written(source):
    assert sanitized(source) == source


def test_records_show_every_line_and_what_did_not_run():
    document = exported(command("echo a\r\nrm b", status="declined"))
    assert "### Command, refused and not run\n\n```console\n$ echo a\\r\n> rm b\n```" in document
