import pytest

from triode.actors.config.agents_md import project_documents
from triode.actors.sandbox.permissions import permissions_for

TEXT = "Don’t touch “legacy” – it’s naïve.\r\nCoût: 5 €"


def read(config_dirs, **caller):
    settings = config_dirs.load(**caller)
    permissions = permissions_for(settings, config_dirs.root / "sessions/one/tmp", ())
    documents, warnings = project_documents(settings, permissions)
    return [document.text for document in documents], warnings


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", [TEXT, "Use tabs."])
def test_instructions_read_the_same_in_each_encoding(config_dirs, encoding, text):
    config_dirs.write("app/AGENTS.md", text.encode(encoding))
    assert read(config_dirs) == ([text.replace("\r", "")], [])


def test_another_encoding_is_reported_and_not_taken_for_utf_16(config_dirs):
    config_dirs.write("app/AGENTS.md", "AAA 日本語のルールです".encode("shift_jis"))
    texts, [warning] = read(config_dirs)
    assert not texts and "Save it as UTF-8" in warning


def test_imports_are_followed_once_each_and_not_in_code(config_dirs):
    main = "See @docs/a\\ b.md, (@c.txt) and @ann.\nNot `@no.md` or me@no.md.\n```\n@no.md\n```"
    files = {
        "CLAUDE.md": main,
        "docs/a b.md": "@../c.txt @../CLAUDE.md",
        "c.txt": "C",
        "no.md": "No",
        ".claude/rules/style/tabs.md": "Tabs",
        "CLAUDE.local.md": "Mine",
    }
    for name, text in files.items():
        config_dirs.write(f"app/{name}", text)
    assert read(config_dirs) == (["Tabs", "Mine", "C", files["docs/a b.md"], main], [])
    config_dirs.write("app/AGENTS.md", "Ask @no.md\n@c.txt")
    assert read(config_dirs) == (["C", "Ask @no.md\n@c.txt"], [])


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("../outside.md", "out of the project"),
        ("~/notes.md", "out of the project"),
        ("link.md", "out of the project"),
        (".env", "may hold secrets"),
        ("private/plan.md", "the sandbox hides"),
        ("gone.md", "not there"),
    ],
)
def test_an_import_that_is_not_read_is_named(config_dirs, name, said):
    for file in ("outside.md", "me/notes.md", "app/.env", "app/private/plan.md"):
        config_dirs.write(file, "Secret")
    (config_dirs.project / "link.md").symlink_to("../outside.md")
    config_dirs.write("app/CLAUDE.md", f"Read @{name}")
    texts, [warning] = read(config_dirs, overrides={"sandbox.deny_read": ["private"]})
    assert texts == [f"Read @{name}"] and said in warning
