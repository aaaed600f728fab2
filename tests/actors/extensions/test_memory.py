from pathlib import Path

from tests.support.embedded import drive
from tests.support.extensions import use
from tests.support.model import call
from tests.support.model.calls import run
from triode.pipeline.protocol import items, requests
from triode.pipeline.protocol.extensions import MemoryRead


async def one_turn(harness, *replies, prompt="Go", **settings):
    harness.model.script(*replies, "Done.")
    async with drive(harness, **settings) as driver:
        await driver.turn(prompt)
        driver.notes = await driver.call(MemoryRead())
    return driver, harness.model.requests[-1]


def move_to(harness, folder, repository=False):
    (folder / ".git" if repository else folder).mkdir(parents=True, exist_ok=True)
    harness.work = folder
    if repository:
        harness.git("init", "-q")


async def test_notes_outlast_the_thread_and_stay_in_their_project(harness, model):
    search = call("find_tools", query="remember a note")
    driver, request = await one_turn(harness, search, use("save_memory", note="Tests need Docker"))
    assert request.outputs[0].startswith('{"name":"save_memory"')
    assert driver.items(items.DynamicToolCall)[0].arguments == {"note": "Tests need Docker"}
    file = Path(driver.notes.path)
    assert file.read_text() == "- Tests need Docker\n"
    file.write_text("- Tests need Podman\n" + "- Filler\n" * 2000)

    move_to(harness, harness.work / "sub")
    _, request = await one_turn(harness)
    assert "Tests need Podman" in request.text and str(file) in request.text
    assert request.text.count("Filler") < 500
    _, request = await one_turn(harness, **{"memories.use_memories": False})
    assert "Podman" not in request.text
    move_to(harness, harness.work / "work", repository=True)
    _, request = await one_turn(harness)
    assert "Podman" not in request.text
    assert len(model.requests) == 6


async def test_a_read_only_thread_saves_nothing(harness):
    driver, request = await one_turn(
        harness, use("save_memory", note="x"), sandbox_mode="read-only"
    )
    assert "read-only" in request.outputs[0]
    assert driver.notes.text == ""
    driver.check_items_are_paired()


async def test_past_threads_of_this_project_alone_are_searched(harness):
    ours, _ = await one_turn(harness, run("echo Kettle-$((6*7)) 茶壶"), prompt="Boil water")
    home = harness.work
    move_to(harness, harness.folder / "other", repository=True)
    other, _ = await one_turn(harness, prompt="kettle-42 is private")
    harness.work = home
    (harness.home / "threads/junk.jsonl").write_text("not a transcript")
    calls = [
        use("search_threads", query="which kettle-42?", limit=1),
        use("search_threads", query="private 茶"),
        use("read_thread", thread=ours.id),
        use("read_thread", thread=other.id),
    ]
    _, request = await one_turn(harness, calls, prompt="Which kettle-42 did we use?")
    found, by_letter, read, refused = request.outputs
    assert found.startswith(f"[thread {ours.id} entry 3, ") and "Kettle-42" in found
    assert "茶壶" in by_letter and "private" not in by_letter
    assert "Boil water" in read and read.endswith("Done.")
    assert "another project" in refused


async def test_what_compaction_dropped_is_found(harness, model):
    model.script(run("echo port-$((8000+123)); seq 500"), "Noted.", "A summary.")
    model.script(use("search_threads", query="port-8123"), "Done.")
    async with drive(harness) as driver:
        await driver.turn("Find the port")
        await driver.call(requests.ThreadCompactStart(driver.id))
        await driver.end()
        await driver.turn("Which port was it?")
    assert b"port-8123" not in model.requests[-2].raw
    assert "port-8123\n1\n2" in model.requests[-1].outputs[-1]
