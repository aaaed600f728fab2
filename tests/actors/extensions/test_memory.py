import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from tests.support.embedded import drive
from tests.support.extensions import use
from tests.support.model import call
from tests.support.model.calls import run
from tests.support.requirements import hub_env
from tests.support.waiting import eventually
from triode.pipeline.config.schema import Memories
from triode.pipeline.protocol import items, requests
from triode.pipeline.protocol.extensions import MemoryRead, MemorySearch, MemoryWrite
from triode.pipeline.search import PASSAGE_CHARS, passages_of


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
    assert found.startswith(f"[thread {ours.id} entry 2, ") and "Kettle-42" in found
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


async def found(driver, query):
    return (await driver.call(MemorySearch(query))).text


async def test_a_question_in_other_words_finds_the_answer_and_the_tool(harness, model):
    said = ["The suite hung because two fixtures took the same locks in opposite order."]
    said += [f"The tests of module {n} are in its own folder." for n in range(12)]
    model.script(*said)
    async with drive(harness) as driver:
        for number in range(len(said)):
            await driver.turn(f"Question {number}")
        assert "hung" not in await found(driver, "what caused the deadlock?")
    async with drive(harness, **{"memories.search_by_meaning": True}) as driver:
        for _ in range(20):  # A search waits only briefly for the model's download.
            if "by words only" not in (text := await found(driver, "what caused the deadlock?")):
                break
        assert text.split("\n")[1] == said[0]
        model.script(call("find_tools", query="look through old chats", limit=2), "Done.")
        await driver.turn("Go")
        assert '{"name":"search_threads"' in model.requests[-1].outputs[0]

        (index,) = harness.home.glob("memories/*.sqlite")
        model.script("Customers paid twice when the webhook was retried.")
        await driver.turn("Why?")
        with closing(sqlite3.connect(index, check_same_thread=False)) as database:
            held = "SELECT 1 FROM vectors JOIN passages p ON p.id = passage WHERE text LIKE 'Cust%'"
            await eventually(lambda: database.execute(held).fetchall())  # It needs no search.
        index.write_bytes(b"damaged" * 1000)
        assert "Customers paid twice" in await found(driver, "duplicate payments")


def test_the_runtime_of_the_model_keeps_no_telemetry(tmp_path):
    script = "from triode.actors.search.embedding import Embedder as E; import sys; E(sys.argv[1])"
    command = [sys.executable, "-c", script, Memories().embedding_model]
    subprocess.run(command, env=hub_env() | {"HOME": str(tmp_path)}, check=True)
    assert list(tmp_path.rglob(".onnxruntime")) == []


async def test_triodes_own_reminders_are_not_found(harness, model):
    model.script([run("echo steam")], [run("echo steam")], [run("echo steam")], "Done.")
    async with drive(harness) as driver:
        await driver.turn("Boil water")
        assert "<repeated_call>" in model.requests[-1].text
        assert "steam" in await found(driver, "steam")
        assert "repeated_call" not in await found(driver, "repeated_call")


async def test_a_model_that_cannot_be_loaded_leaves_the_search_by_words(harness):
    options = {"search_by_meaning": True, "embedding_model": str(harness.folder / "none")}
    async with drive(harness, memories=options) as driver:
        await driver.call(MemoryWrite("useCartDrawer needs the provider; 支付 is separate"))
        for query in ("usecartdrawer", "cart drawers", "支付", '"provider" AND (\ud800'):
            text = await found(driver, query)
            assert text.startswith("[saved note]\n- useCartDrawer")
            assert "by words only" in text and "model_quantized.onnx" in text


async def test_what_was_rewound_deleted_or_removed_from_the_notes_is_forgotten(harness, model):
    model.script("Walrus.", "Zebra.", "Quokka.")
    async with drive(harness) as driver:
        await driver.turn("First")
        second = await driver.turn("Second")
        await driver.call(MemoryWrite("Ibex"))
        everything = "walrus zebra quokka ibex"
        text = await found(driver, everything)
        assert all(word in text for word in ("Walrus", "Zebra", "Ibex"))
        await driver.call(requests.ThreadRevert(driver.id, second.id))
        await driver.turn("Third")
        await driver.call(MemoryWrite(replaces="Ibex"))
        text = await found(driver, everything)
        assert [w for w in everything.title().split() if w in text] == ["Walrus", "Quokka"]
        assert f"[thread {driver.id} entry 3, " in await found(driver, "quokka")
        await driver.call(requests.ThreadDelete(driver.id))
        (index,) = harness.home.glob("memories/*.sqlite")
        assert not re.search(b"walru|quokka|zebra", index.read_bytes().lower())
        assert await found(driver, everything) == "Nothing matches."


async def test_a_correction_makes_the_model_offer_a_note(harness, model):
    model.always("Done.")
    prompts = ["Never mind the docs.", "Now the tests.", "No, we never mock the database."]
    async with drive(harness) as driver:
        for prompt in prompts:
            await driver.turn(prompt)
    assert ["<lesson>" in request.text for request in model.requests] == [False, False, True]


@given(st.text(st.sampled_from("ab .\n茶"), max_size=300), st.integers(1, 20))
def test_passages_hold_the_whole_text(piece, times):
    passages = [each.strip("…") for each in passages_of(piece * times)]
    assert all(len(each) <= PASSAGE_CHARS for each in passages)
    assert "".join("".join(passages).split()) == "".join((piece * times).split())
