"""References are read without git. The sample is from git 2.56, with blocks of 256 bytes."""

import subprocess
from pathlib import Path

from triode.actors.system.refs import read_ref
from triode.actors.undo.workspace import head_of

SAMPLE = Path(__file__).parents[2] / "samples/reftable.tar.gz"


def test_a_reftable_gives_the_newest_value_of_each_reference(tmp_path):
    (folder := tmp_path / ".git").mkdir()
    subprocess.run(["tar", "xzf", SAMPLE, "-C", folder], check=True)
    assert head_of(tmp_path) == "main at 7ae190dd7a"
    assert read_ref(folder, "refs/tags/v1") == "3b05dc27571ab92af2b652c9e735748d57d7baf3"
    assert read_ref(folder, "refs/heads/gone") == read_ref(folder, "refs/zzz") == ""
    for table in folder.glob("reftable/*.ref"):
        table.write_bytes(table.read_bytes()[:30])
    assert read_ref(folder, "refs/tags/v1") == ""
