"""An exported message stays text, and stays in its place."""

import re

import pytest
from hypothesis import example, given
from markdown_it import MarkdownIt

from tests.support.fuzzing import odd_text
from triode.pipeline.protocol import items
from triode.pipeline.protocol.extensions import WholeThread
from triode.pipeline.protocol.threads import Thread, Turn
from triode.ui.export import as_markdown
from triode.ui.markdown import sanitized

VIEWERS = [MarkdownIt("commonmark", {"maxNesting": 100}) for _ in range(2)]
VIEWERS[0].enable(["table", "strikethrough"])
for viewer in VIEWERS:
    viewer.validateLink = lambda url: True


def exported(*happened, title="t"):
    turns = (Turn("1", "completed", happened),)
    return as_markdown(
        WholeThread(Thread("t", title, "/", "cli", "0", 0, 0, name=title, turns=turns))
    )


def command(script, **fields):
    return items.CommandExecution("c", script, "/", (items.CommandAction(script),), **fields)


@given(odd_text)
@example("<script>alert(1)</script> ![x](https://a.test/i) [x](JaVaScRiPt:alert(1))")
@example("[x]: javascript:alert(1)\n\n[x] ![x] <javascript:x> [y](javascript&amp;colon;x)")
@example("a|b\n-|-\n`x|<img src=x>`|c")
@example("## User\n\nUser\n----\n\n````\nunclosed")
@example("[x](javascript:1) [y][r]\n\n[r]: javascript:2")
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
        "[calc.py](calc.py:2), [it](calc.py:2:5) and [more](src/calc.py:2-9)",
        "שלום!\u200f ภาษา\u200bไทย Donau\xadschiff",
    ],
)
def test_ordinary_markdown_is_exported_as_written(source):
    assert sanitized(source) == source


def test_records_show_every_line_and_what_did_not_run():
    document = exported(command("echo a\r\nrm b", status="declined"))
    assert "### Command, refused and not run\n\n```console\n$ echo a\\r\n> rm b\n```" in document


def test_a_reference_link_is_a_link_within_its_own_message():
    source = '[ref][R], [r] and [make](Makefile:2)\n\n[r]: https://a.test "Title"'
    links = "[ref](https://a.test), [r](https://a.test) and [make](./Makefile:2)"
    assert sanitized(source) == f'{links}\n\n\\[r\\]: https://a.test "Title"'
    assert "](" not in sanitized("[ref][r]")


def test_a_long_target_is_not_repeated_without_end():
    source = "[r] " * 5000 + "\n\n[r]: https://a.test/" + "x" * 3000
    assert len(sanitized(source)) < 15 * len(source)


@pytest.mark.parametrize(
    ("kind", "diff", "shown"),
    [
        ("add", "- item one\n", "+- item one"),
        ("delete", "+a\r\nb", "-+a\n-b\n\\ No newline at end of file"),
        ("update", "@@ -1 +1 @@\n-a\r\n+b\r\n", "@@ -1 +1 @@\n-a\n+b"),
        ("update", "@@ -1 +1 @@\n-a\n+a\r\n", "@@ -1 +1 @@\n-a\n+a\\r"),
    ],
)
def test_a_diff_has_its_signs_and_shows_only_mixed_line_ends(kind, diff, shown):
    change = items.Change("/f", items.ChangeKind(kind), diff)
    assert f"# {kind} /f\n{shown}\n```" in exported(items.FileChange("p", (change,), "completed"))
