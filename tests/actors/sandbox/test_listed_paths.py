"""The user's own lists of what commands may read and write, in a real sandbox."""

import pytest

from tests.support.sandbox import CONFINED


@pytest.mark.parametrize("backend", CONFINED)
async def test_globs_exceptions_and_read_only_paths_hold(machine, backend):
    for name in (
        "work/a/[id]/k.pem",
        "work/b/old",
        "work/docs/page",
        "out/sdk/lib",
        "out/other",
        "me/notes",
    ):
        machine.write(name, f"<{name}>")
    (machine.work / "link").symlink_to(machine.home / "notes")
    lists = {
        "deny_read": ["/", "**/*.pem"],
        "allow_read": [str(machine.outside / "sdk"), str(machine.work / "link")],
        "deny_write": ["docs/**", "b/new.lock"],
    }
    script = """exec 2>&-; cat a/*/k.pem ../out/other link docs/page ../out/sdk/lib
        for f in docs/page docs/more b/new.lock b/free; do echo x > $f && echo " $f"; done"""
    result = await machine.run(script, backend, sandbox=lists)
    assert result.output.split() == ["<work/docs/page><out/sdk/lib>", "b/free"]


@pytest.mark.parametrize("backend", CONFINED)
async def test_only_a_subfolder_of_the_workspace_can_be_writable(machine, backend):
    machine.write("work/logs/old")
    result = await machine.run(
        "exec 2>&-; for file in top logs/new; do echo x > $file && echo $file; done",
        backend,
        sandbox={"deny_write": ["."]},
        sandbox_workspace_write={"writable_roots": ["logs"]},
    )
    assert result.output.split() == ["logs/new"]
