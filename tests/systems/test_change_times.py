"""What shows that a file has changed, on each system."""

from types import SimpleNamespace

import pytest

from triode.actors import system


@pytest.mark.parametrize(
    ("platform", "ctime", "mtime", "expected"),
    [
        ("win32", 1, 5, 5),  # It was written after it was made.
        ("win32", 5, 1, 5),  # A copy keeps the time of its original's last write.
        ("linux", 1, 5, 1),  # Any program can set the time of the last write.
    ],
)
def test_a_write_in_place_counts_as_a_change(monkeypatch, platform, ctime, mtime, expected):
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform=platform))
    assert system.last_change(SimpleNamespace(st_ctime_ns=ctime, st_mtime_ns=mtime)) == expected


def marks(ctime=5, mtime=3, size=4):
    status = SimpleNamespace(st_ctime_ns=ctime, st_mtime_ns=mtime, st_size=size, st_ino=9)
    return system.change_marks(status)


@pytest.mark.parametrize("write", [{"mtime": 7}, {"mtime": 2}, {"size": 8}])
def test_a_write_shows_on_windows_though_the_creation_time_stays(monkeypatch, write):
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="win32"))
    assert marks(**write) != marks()


def test_the_marks_elsewhere_are_those_that_journals_already_hold(monkeypatch):
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="linux"))
    assert marks() == [5, 9]
