import os

import pytest

from tests.support.trees import mode_of
from triode.actors.system.files import private_folder, read_text, replace_file, update_text
from triode.pipeline.errors import TriodeError


def test_every_folder_that_is_made_is_private(tmp_path):
    folder = private_folder(tmp_path / "a" / "b")
    assert [mode_of(path) for path in (folder, folder.parent)] == [0o700, 0o700]


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    (file := tmp_path / "f").write_text("old")
    with pytest.raises(TypeError):
        replace_file(file, "not bytes")
    assert (file.read_text(), os.listdir(tmp_path)) == ("old", ["f"])


def test_a_link_to_a_missing_file_is_written_through(tmp_path):
    (link := tmp_path / "link").symlink_to("real")
    assert read_text(link) is None
    update_text(link, lambda text: text + "new")
    assert (tmp_path / "real").read_text() == "new"


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TriodeError, match=r"Cannot write .*file/f"):
        update_text(tmp_path / "file" / "f", lambda text: "new")
