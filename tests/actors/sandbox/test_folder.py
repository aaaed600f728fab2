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
