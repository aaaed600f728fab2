"""A folder that is too deep for the kernel to name is still known by its present path."""

import os
import threading

import pytest

from triode.actors.supervisor import paths
from triode.actors.system.trees import remove_tree


@pytest.fixture
def deep(tmp_path):
    """An open folder whose path is over twice the kernel's limit, and that path."""
    folder, path = os.open(tmp_path, os.O_RDONLY), bytes(tmp_path.resolve())
    for name in [b"n\n" * 100] * 50:
        os.mkdir(name, dir_fd=folder)
        folder, above = os.open(name, os.O_RDONLY, dir_fd=folder), folder
        os.close(above)
        path += b"/" + name
    yield folder, path
    os.close(folder)
    remove_tree(tmp_path)


def path_of(resolver, folder):
    try:
        return resolver.place(threading.get_native_id(), folder, b"file", follow=False).path
    finally:
        resolver.close_all()


@pytest.mark.parametrize("left", ["nothing", "link", "folder"])
def test_a_move_is_noticed_whatever_takes_the_old_name(deep, left):
    (folder, path), resolver = deep, paths.Resolver(None)
    os.mkdir("old", dir_fd=folder)
    moved = os.open("old", os.O_RDONLY, dir_fd=folder)
    assert path_of(resolver, moved) == path + b"/old/file"
    os.rename("old", "new", src_dir_fd=folder, dst_dir_fd=folder)
    if left == "link":
        os.symlink("new", "old", dir_fd=folder)
    elif left == "folder":
        os.mkdir("old", dir_fd=folder)
    assert path_of(resolver, moved) == path + b"/new/file"
    os.close(moved)


def test_a_new_folder_costs_one_listing_however_deep_it_is(deep, monkeypatch):
    (folder, path), resolver = deep, paths.Resolver(None)
    path_of(resolver, folder)
    os.mkdir("new", dir_fd=folder)
    new, listed, scandir = os.open("new", os.O_RDONLY, dir_fd=folder), [], os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda fd: listed.append(fd) or scandir(fd))
        assert [path_of(resolver, new) for _ in range(3)] == [path + b"/new/file"] * 3
    assert len(listed) == 1
    os.close(new)
