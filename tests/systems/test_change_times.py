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
