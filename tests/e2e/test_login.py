import os

import pytest

from tests.support.trees import mode_of

KEY = "sk-stored-0123456789"


def test_a_stored_key_is_private_used_and_kept_out_of_every_other_file(harness, model):
    harness.run("login", "--with-api-key", input=f"\ufeff{KEY}\r\n")
    assert mode_of(harness.home / "auth.json") == 0o600
    assert "scripted: the key stored" in harness.run("login", "status").stdout
    model.script("Hello.")
    harness.exec("--trace", "hi")
    assert model.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert list(harness.home.glob("traces/*.jsonl"))
    files = [path for path in harness.home.rglob("*") if path.is_file()]
    assert [path.name for path in files if KEY.encode() in path.read_bytes()] == ["auth.json"]


def test_a_typed_key_is_not_echoed(harness):
    main, side = os.openpty()
    streams = {"stdin": side, "stdout": side, "stderr": side}
    with (
        harness.start("login", "scripted", **streams, start_new_session=True),
        open(main, "r+b", 0) as tty,
    ):
        os.close(side)
        shown = b""
        while b"Key for Scripted" not in shown:
            shown += tty.read(1000)
        tty.write(f"{KEY}\n".encode())
        while b"Stored" not in shown:
            shown += tty.read(1000)
    assert KEY.encode() not in shown
    assert KEY in (harness.home / "auth.json").read_text()


def test_logout_removes_only_the_named_key(harness):
    harness.run("login", "scripted", input=KEY)
    harness.run("login", "anthropic", input="sk-other")
    assert "scripted, anthropic" in harness.run("logout", code=2).stderr
    harness.run("logout", "scripted")
    assert harness.run("login", "status").stdout.startswith("anthropic: ")
    harness.run("logout")
    harness.run("login", "status", code=1)


@pytest.mark.parametrize(
    ("arguments", "typed", "code"), [([], "", 1), ([], "a\nb", 1), ([KEY], "", 2)]
)
def test_what_is_not_a_key_is_neither_stored_nor_repeated(harness, arguments, typed, code):
    assert KEY not in harness.run("login", *arguments, input=typed, code=code).stderr
    assert not (harness.home / "auth.json").exists()


def test_a_key_file_of_another_kind_is_left_alone(harness):
    (harness.home / "auth.json").write_text('{"OPENAI_API_KEY": "theirs"}')
    assert "Move it away" in harness.run("login", input=KEY, code=1).stderr
    assert "theirs" in (harness.home / "auth.json").read_text()


def test_a_key_file_of_format_1_opens(harness):
    key = '{"key":"sk-released-0123","origin":"https://api.anthropic.com"}'
    (harness.home / "auth.json").write_text(f'{{"version":1,"keys":{{"anthropic":{key}}}}}\n')
    assert harness.run("login", "status").stdout.startswith("anthropic: the key stored")
