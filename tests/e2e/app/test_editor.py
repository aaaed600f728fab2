"""In an editor's panel, whatever starts a turn says what the editor shows at that moment."""

from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from tests.support.trees import write
from tests.support.waiting import wait_until


@pytest.fixture
def select(user, harness, shop):
    """Frames the app as an editor does, and gives a function that selects some text there."""
    handler = partial(SimpleHTTPRequestHandler, directory=harness.temp)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        origin = f"http://127.0.0.1:{server.server_port}"
        address = user.start("--frame-ancestor", origin).replace("#", f"?editor={origin}#")
        frame = f'<link rel="icon" href="data:,"><iframe width=1200 height=700 src="{address}">'
        write(harness.temp / "index.html", f"{frame}</iframe>")
        editor = user.context.new_page()
        editor.goto(origin)
        user.page = editor.frame_locator("iframe")
        user.draft.wait_for()

        def select(text):
            file = {
                "path": f"{harness.work}/{len(text)}.py",
                "is_saved": True,
                "first": 1,
                "last": 1,
            }
            file |= {"selected": text, "is_cut": False, "problem_count": 0, "problems": []}
            editor.evaluate("file => frames[0].postMessage({name: 'state', file}, '*')", file)
            user.see(f"{len(text)}.py", "#open-file")

        yield select
        server.shutdown()


def fill_best_of(user):
    user.click("Best of N")
    user.page.locator("#best-of-form [name=task]").fill("Fix it")
    user.page.locator("#best-of-form [name=count]").fill("2")
    user.click("Start")


STARTS = {
    "implement": (1, lambda user: user.click("Implement it")),
    "in a new thread": (1, lambda user: user.click("Implement it in a new thread")),
    "init": (1, lambda user: user.send("/init")),
    "best of": (2, lambda user: user.send("/best-of 2 Fix it")),
    "the form": (2, fill_best_of),
}


@pytest.mark.parametrize("how", STARTS)
def test_a_turn_gets_the_present_selection(user, model, select, how):
    turns, start = STARTS[how]
    model.script("1. Count the items.", *["Counted."] * turns)
    select("old_lines")
    user.send("/plan Fix the total")
    user.see("Implement this plan?")
    select("the_new_lines")
    start(user)
    wait_until(lambda: len(model.requests) == 1 + turns)
    assert "old_lines" in model.requests[0].text
    for request in model.requests[1:]:
        # An attempt must be pointed at its own copy of the file, and not at the user's.
        assert "the_new_lines" in request.text and "Open in the editor: 13.py" in request.text
