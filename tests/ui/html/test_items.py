from base64 import b64encode
from io import BytesIO
from random import Random
from typing import get_args

import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from markupsafe import Markup
from PIL import Image

from tests.support.fuzzing import odd_text
from triode.pipeline.diffs import changed_files
from triode.pipeline.protocol import items
from triode.pipeline.protocol.threads import PlanStep, Turn, TurnError
from triode.ui.html.items import Place, file_html, item_html, plan_html, turn_html
from triode.ui.html.prose import markdown_html

PIXEL = "data:image/png;base64,iVBORw0KGgo="


def every_item(text):
    """One item of each type, with the text wherever it can go."""
    change = items.Change(text, items.ChangeKind("update", text), f"@@ -1 +1 @@\n-a\n+{text}\n")
    said = items.McpResult(({"type": "text", "text": text},))
    inputs = items.TextInput(text), items.ImageInput(text), items.SkillInput(text, text)
    return [
        items.UserMessage(text, inputs),
        items.AgentMessage(text, text),
        items.Plan(text, text),
        items.Reasoning(text, (text,)),
        items.CommandExecution(
            text, text, text, (items.CommandAction(text),), "failed", aggregated_output=text
        ),
        items.FileChange(text, (change,), "failed", text),
        items.DynamicToolCall(text, text, {text: text}, content_items=({"text": text},)),
        items.McpToolCall(text, text, text, [text] * 9, "completed", said),
        items.CollabAgentToolCall(text, text, text, prompt=text, agent_path=text),
        items.EnteredReviewMode(text, text),
        items.ExitedReviewMode(text, text, ()),
        items.ImageView(text, text),
        items.WebSearch(text, text),
        items.ImageGeneration(text, text, text),
        items.ContextCompaction(text, 9000, 100),
    ]


def parsed(html):
    return BeautifulSoup(html, "html.parser")


def test_every_type_of_item_is_one_element():
    made = every_item("word")
    assert {type(item) for item in made} == set(get_args(items.ThreadItem))
    for item in made:
        (element,) = parsed(item_html(item)).find_all(recursive=False)
        assert element["data-item"] == "word"
        assert element.text.strip()


@pytest.mark.parametrize(
    "text",
    [
        '"><script>x</script><img src=//example.com onerror=x>',
        "</pre></details><style>*{}</style>' style='x",
        "a\x1b[2J\u202eb\ud800\0 &#x202e;",
    ],
)
def test_text_stays_text(text):
    turn = Turn("t", "failed", tuple(every_item(text)), error=TurnError(text))
    html = turn_html(turn) + plan_html([PlanStep(text, "pending")], text)
    page = parsed(html)
    assert not page.select("script, img, style, [style], [onerror]")
    assert len(page.find_all(class_="item", recursive=False)) == len(turn.items) + 2
    assert not set(html) & set("\x1b\u202e\ud800\0")


def test_markdown_loads_nothing_and_links_only_to_the_web():
    page = parsed(
        markdown_html(
            "# Title\n![logo](https://example.com/a.png) [run](javascript:x) [v](vscode://x)\n"
            "[file](src/a.py:3) [far](//example.com) see https://example.com/b?c=1&d=2.\n\n"
            "| a |\n|--:|\n| **1** |\n\n```python\ndef f(): ...\n```"
        )
    )
    links = [link["href"] for link in page("a")]
    assert links == ["https://example.com/a.png", "https://example.com/b?c=1&d=2"]
    assert not page.select("img, [style], h1, h2")
    assert page.select_one("[data-path='src/a.py:3']").text == "file"
    assert page.select_one("td.right strong").text == "1"
    assert page.select_one("pre .t-keyword").text == "def"


def test_only_embedded_images_and_those_that_the_page_serves_are_shown():
    urls = PIXEL, "https://example.com/a.png", "data:image/svg+xml;base64,AAAA"
    message = items.UserMessage("u", (*map(items.ImageInput, urls), items.LocalImageInput("/a")))
    assert [image["src"] for image in parsed(item_html(message))("img")] == [PIXEL]
    served = parsed(item_html(message, Place(image_url="/files{}".format)))
    assert [image["src"] for image in served("img")] == [PIXEL, "/files/a"]


def test_a_page_with_a_limit_has_small_images_and_texts():
    Image.frombytes("L", (900, 900), Random(1).randbytes(810_000)).save(png := BytesIO(), "PNG")
    urls = (f"{PIXEL[:22]}{b64encode(data).decode()}" for data in (png.getvalue(), b"x" * 2000))
    parts = ({"text": "line\n" * 100_000}, *({"imageUrl": url} for url in urls))
    html = item_html(
        items.DynamicToolCall("c", "look", {}, content_items=parts), Place(most_bytes=999)
    )
    assert len(html) < 100_000
    assert len(parsed(html)("img")) == len(parsed(html).select(".images .chip")) == 1


def test_a_row_with_too_many_pipes_loses_no_text():
    rows = "| `int | None` | kept |\n| one | two | three |\n| `a` | `b | c` |\n| `odd | tick |"
    page = parsed(markdown_html(f"| type | note |\n|---|---|\n{rows}"))
    assert [[cell.text for cell in row("td")] for row in page("tr")[1:]] == [
        ["int | None", "kept"],
        ["one", "two | three"],
        ["a", "b | c"],
        ["`odd", "tick"],
    ]


@given(odd_text)
def test_any_markdown_gives_only_known_tags_and_web_links(text):
    for tag in parsed(markdown_html(text)).find_all():
        assert tag.attrs.keys() <= {"class", "href", "title", "target", "rel", "data-path", "start"}
        assert tag.name not in ("img", "script", "style", "iframe")
        assert tag.get("href", "http").lower().startswith(("http", "mailto:"))


def test_a_diff_has_numbers_colours_and_marks():
    (file,) = changed_files(
        "diff --git a/a.py b/a.py\n@@ -7,2 +9,2 @@\n import os\n-limit = f(1) < 2\n"
        "\\ No newline at end of file\n+limit = f(30) < 2\n"
    )
    page = parsed(file_html(file, hunk_actions=Markup("<button>{}</button>").format))
    assert [(line.name, line["data-line"], line.text) for line in page.select(".line")] == [
        ("div", "9", "import os"),
        ("del", "8", "limit = f(1) < 2"),
        ("ins", "10", "limit = f(30) < 2"),
    ]
    assert [mark.text for mark in page("mark")] == ["1", "30"]
    assert page.select_one("ins mark .t-number") and page.select_one("del.unended")
    assert page.select_one(".hunk-head button").text == "0"


def test_a_long_command_is_shown_whole_and_a_failed_one_is_open():
    script = "echo one\n" + "x" * 300
    actions = (items.CommandAction(script),)
    command = items.CommandExecution("c", "", "/", actions, "completed", exit_code=2)
    page = parsed(item_html(command))
    assert page.select_one("details.failed[open] .code").text == script
    assert "exit code 2" in page.summary.text


@pytest.mark.parametrize("ending", [{"stopped": True, "exit_code": 130}, {}])
def test_a_stopped_command_is_marked_as_neither_passed_nor_failed(ending):
    item = items.CommandExecution(
        "id", "serve", "/", (items.CommandAction("serve"),), "completed", **ending
    )
    page = BeautifulSoup(item_html(item, Place("/")), "html.parser")
    assert page.select_one(".call")["class"] == ["item", "call", "stopped"]
