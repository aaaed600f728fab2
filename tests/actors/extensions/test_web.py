import gzip
import json
from contextlib import ExitStack

import pytest

from tests.support.embedded import drive
from tests.support.model import call
from tests.support.web import LocalServer, QuietHandler, web_server
from triode.pipeline.protocol.questions import Approval
from triode.pipeline.web import as_markdown, page_of

PAGE = """<html><head><meta charset="windows-1252"><script>steal()</script></head><body>
<main hidden>Loading</main><nav>Menu</nav><main><h1>Caf\xe9<a class="x headerlink">#</a></h1>
<p>See <a href="../api">snake_case</a>.</p>
<pre>def f():\n    return 1</pre><img src="data:image/png;base64,AAAA" alt="A cup"></main>"""


def redirecting(target):
    class Handler(QuietHandler):
        def do_GET(self):
            self.send_response(302)
            self.send_header("Location", target)
            self.end_headers()

    return LocalServer(Handler)


def fetch(url, **more):
    return call("web_fetch", url=url, **more)


def test_a_page_becomes_markdown_without_its_clutter(monkeypatch):
    monkeypatch.delattr("soupsieve.compile")  # It fails on Python 3.11.2.
    text = as_markdown(PAGE.encode("cp1252"), "text/html", "https://a.example/docs/page")
    link, code = "[snake_case](https://a.example/api)", "```\ndef f():\n    return 1\n```"
    assert text == f"# Café\n\nSee {link}.\n\n{code}\n\nA cup"
    assert as_markdown(b"<div>" * 5000 + b"deep", "", "https://a.example") == "deep"


@pytest.mark.parametrize("text", ["雪" * 1000, "a line\n" * 500])
def test_the_pages_of_a_text_add_up_to_it(text):
    count = int(page_of(text, 1, 200).rpartition(" ")[2].rstrip("]"))
    pages = (page_of(text, n + 1, 200).rpartition("\n[page")[0] for n in range(count))
    assert "".join(pages) == text


@pytest.mark.parametrize("answer", ["accept", "decline"])
async def test_each_redirect_passes_the_network_policy(harness, model, answer):
    with web_server() as private, redirecting(private.origin) as allowed:
        model.script(fetch(allowed.origin), "Done.")
        async with drive(harness, **{"network.allow": [f"localhost:{allowed.port}"]}) as thread:
            await thread.start("Read it.")
            question = await thread.question()
            assert question.request.grant.ports == (private.port,) and not private.seen
            question.reply.send(Approval(answer, note="Use the mirror."))
            await thread.end()
    [output] = model.requests[-1].outputs
    assert output.endswith("served") == bool(private.seen) == (answer == "accept")
    assert ("Use the mirror." in output) == (answer == "decline")


async def test_what_is_too_large_or_no_page_is_cut_or_refused(harness, model):
    headers = {"Content-Type": "text/plain", "Content-Encoding": "gzip"}
    with ExitStack() as stack:
        bomb = stack.enter_context(web_server({"/": gzip.compress(b"a\n" * 2**24)}, headers))
        image = stack.enter_context(web_server(headers={"Content-Type": "image/png"}))
        loop = stack.enter_context(redirecting("/again"))
        escape = stack.enter_context(redirecting("file:///etc/passwd"))
        others = (fetch(server.origin) for server in (image, loop, escape))
        model.script(fetch(bomb.origin), fetch(bomb.origin, page=53), [*others], "Done.")
        async with drive(harness, **{"network.allow": ["localhost"]}) as thread:
            await thread.turn("Read them.")
    first, last, *refused = model.requests[-1].outputs
    assert first.endswith("[page 1 of 53]") and "over the limit of 2 MB" in last
    reasons = ["image/png, and not text", "redirects more than 10", "not an http://"]
    assert all(reason in output for reason, output in zip(reasons, refused, strict=True))
    assert len(bomb.seen) == 1


@pytest.mark.parametrize("kind", ["searxng", "brave", "tavily"])
async def test_a_service_searches_for_a_provider_that_cannot(harness, model, kind):
    results = {"results": [{"title": "Tea", "url": "https://a.example", "content": "Hot."}]}
    harness.env["SEARCH_PASS"] = "k3y"
    with web_server({"/": {"web": results} if kind == "brave" else results}) as server:
        service = {"kind": kind, "url": server.origin, "env_key": "SEARCH_PASS"}
        model.script(call("web_search", query="tea & milk"), "Done.")
        async with drive(harness, web_search="live", search_service=service) as thread:
            await thread.turn("Search.")
    [visit] = server.seen
    assert "q=tea+%26+milk" in visit.target or json.loads(visit.body)["query"] == "tea & milk"
    assert "k3y" in str(visit.headers)
    assert model.requests[-1].outputs == ["Tea\nhttps://a.example\nHot."]


def test_cells_items_and_blocks_stay_apart_without_their_optional_end_tags():
    page = b"<table><tr><th>a<th>b<tr><td>1<td>2</table><ul><li>c<li>d</ul><aside>e</aside>f"
    text = as_markdown(page, "text/html", "https://a.example")
    assert text == "| a | b |\n| --- | --- |\n| 1 | 2 |\n\n- c\n- d\n\ne\n\nf"
