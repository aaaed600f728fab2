from pathlib import Path

from tests.support.sandbox import Sandboxed
from triode.actors.sandbox import folder, open_sandbox, open_sandboxes
from triode.actors.sandbox.folder import SessionFolder


async def test_the_empty_folder_of_a_killed_session_is_removed(tmp_path):
    (tmp_path / "killed").mkdir()
    (own := SessionFolder(tmp_path / "own")).create()
    assert list(own.abandoned()) == []
    assert list(tmp_path.iterdir()) == [own.path]
    await own.remove()


async def test_a_folder_that_is_removed_as_it_is_made_is_made_again(tmp_path):
    (other := SessionFolder(tmp_path / "other")).create()
    found = []

    class Overtaken(SessionFolder):
        def _acquire_lock(self):
            super()._acquire_lock()
            if not found:
                found.append(list(other.abandoned()))

    (own := Overtaken(tmp_path / "own")).create()
    assert own.temp.is_dir() and found == [[]]
    assert list(other.abandoned()) == [], "it is not locked"
    await own.remove()
    await other.remove()


async def test_a_folder_that_could_not_be_removed_goes_with_the_next_session(machine, monkeypatch):
    settings = machine.settings()

    async def use(sandboxes):
        async with open_sandbox(sandboxes, settings.caller, "thread") as sandbox:
            return Path((await Sandboxed(sandbox, settings).run("echo $TMPDIR")).output.strip())

    async with open_sandboxes() as sandboxes:
        await use(sandboxes)
        with monkeypatch.context() as patch:
            patch.setattr(folder, "remove_tree", lambda _: None)  # As with no descriptor left.
            left = await use(sandboxes)
        assert left.exists()
        await use(sandboxes)
        assert not left.exists()
