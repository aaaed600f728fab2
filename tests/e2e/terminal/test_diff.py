"""/diff, through a real terminal."""

import subprocess

from tests.support.model.calls import edit, patch
from tests.support.terminal import ENTER, RIGHT, TAB
from tests.support.terminal_user import fix

TOKEN = "ghp_" + "k9Xw2mQ7vLp4Rt8ZaB3cD5eF6gH1jK0nM2pQ"


def commit(project):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
    for arguments in (["add", "-A"], [*identity, "commit", "-qm", "Begin"]):
        subprocess.run(["git", *arguments], cwd=project, check=True)


def marked(terminal):
    rows = terminal.emulator.buffer
    texts = ("".join(c.data for _, c in sorted(rows[y].items()) if c.reverse) for y in sorted(rows))
    return [text for text in texts if text]


def test_the_working_tree_the_thread_and_each_turn(terminal_user, model):
    project = terminal_user.project
    commit(project)
    again = edit("cart.py", "    return sum(prices)", "    return sum(prices[2:])")
    model.script([fix(), patch("*** Add File: brief.py\n+x = 1")], "One.")
    model.script([again, patch("*** Delete File: brief.py")], "Two.")
    terminal = terminal_user.open(columns=80, lines=24)
    terminal.enter("/diff")
    terminal.see("No changes to show")
    terminal.turn("First")
    terminal.turn("Second")
    (project / "long.py").write_text("".join(f"v{n} = {n}\n" for n in range(5000)))
    terminal.enter("/diff")
    terminal.see("Working tree   Thread   ‹ Turn 2   ", "2 files +5001 -1", "› cart.py +1 -1")
    assert marked(terminal) == ["1", "2"]
    keyword = terminal.emulator.rows.index("1   def total(prices):")
    assert terminal.emulator.buffer[keyword][4].fg == "magenta"
    terminal.press(RIGHT)
    terminal.see("› long.py +5000")
    terminal.press("/", "v4321", ENTER)
    terminal.see("4322 + v4321 = 4321")
    terminal.press(TAB)
    terminal.see("1 file +1 -1", "2 -     return sum(prices[1:])\n2 +     return sum(prices[2:])")
    terminal.press(TAB)
    terminal.see("› Second", "brief.py -1  deleted")
    terminal.press("[")
    terminal.see("Thread   Turn 1 ›", "› First")
    terminal.resize(120, 24)
    terminal.see("│ brief.py +1  new")
    terminal.press("q")
    terminal.see("Ask, or / for commands")


def test_the_working_tree_runs_no_filter_and_shows_no_secret(terminal_user):
    project = terminal_user.project
    terminal_user.configure('sandbox.deny_read = ["private.txt"]')
    (project / "dos.txt").write_text("a\nb\n")
    commit(project)
    with (project / ".git/config").open("a") as config:
        config.write('[filter "x"]\nclean = touch ran; cat\n[core]\nautocrlf = true\n')
    (project / ".gitattributes").write_text("* filter=x\n")
    (project / "dos.txt").write_bytes(b"a\r\nb\r\n")
    (project / "cart.py").rename(project / "basket.py")
    (project / "private.txt").write_text("Dear diary")
    (project / "ci\x1b.yml").write_text(f"token: {TOKEN}\x1b[2J\n")
    (project / "logo.png").write_bytes(b"\x89PNG\0")
    index = (project / ".git/index").read_bytes()
    terminal = terminal_user.open(columns=120)
    terminal.enter("/diff")
    terminal.see("4 files", "moved from cart.py", "ci\\x1b.yml +1", "[redacted:", "new · binary")
    assert not any(text in terminal.text for text in (TOKEN, "private", "dos.txt"))
    assert not (project / "ran").exists() and (project / ".git/index").read_bytes() == index


def test_prose_is_wrapped_between_words(terminal_user):
    commit(terminal_user.project)
    (terminal_user.project / "notes.md").write_text("unbroken " * 40 + "\n")
    terminal = terminal_user.open(columns=80, lines=24)
    terminal.enter("/diff")
    terminal.until(lambda: terminal.screen.count("unbroken") == 40, "every word whole")
