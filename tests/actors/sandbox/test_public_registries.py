import os

from tests.support.requirements import need
from tests.support.trees import write
from triode.actors.sandbox.public_registries import public_hosts


def test_a_tools_public_hosts_are_read_from_its_own_files(tmp_path):
    need("npm")
    write(tmp_path / ".cargo/registry/index/a.example-1f/config.json", {"dl": "https://b.example"})

    def hosts(tool, is_trusted=bool):
        return public_hosts(tool, {"PATH": os.environ["PATH"]}, tmp_path, is_trusted)

    assert [len(hosts("python")), len(hosts("npm"))] == [2, 1]
    assert hosts("cargo") == ("a.example", "b.example")
    assert hosts("npm", lambda path: False) == ()
