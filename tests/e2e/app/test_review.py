"""The review pane, in a real browser."""

from playwright.sync_api import expect

from tests.support.model.calls import run

LINES = "".join(f"value_{number} = {number}\n" for number in range(30))


def test_comments_reverts_undo_and_a_commit(user, harness, model):
    (source := harness.work / "app.py").write_text(LINES)
    harness.git("add", ".")
    harness.git("commit", "-qm", "Start")
    harness.git("config", "user.name", "Pat")
    harness.git("config", "user.email", "pat@example.com")
    model.script(
        run("sed -i 's/= 2$/= 222/; s/= 28$/= 888/' app.py; echo '<img src=x>' > new.html"),
        "Changed.",
        run("sed -i '1i import os' app.py"),
        "Moved.",
        "Noted.",
    )
    page = user.open()
    user.turn("Change it")
    page.locator("#opens-review").click()
    user.see("<img src=x>", "#review")

    page.locator("ins.line", has_text="222").click(position={"x": 20, "y": 8})
    page.keyboard.type("Too large")
    user.turn("Add an import")  # The comment follows its line.
    page.reload()
    box = page.locator("ins.line[data-line='4'] + .comment textarea")
    expect(box).to_have_value("Too large")
    page.get_by_role("button", name="Comment", exact=True).nth(1).press("Enter")
    page.keyboard.press("Enter")
    page.keyboard.type("Keep this")
    page.keyboard.press("Control+Enter")
    user.see("Noted.")
    sent = model.requests[-1].text
    assert "app.py:4" in sent and "value_2 = 222" in sent and "Too large" in sent
    assert "app.py:29 (a removed line)" in sent
    expect(page.locator(".comment")).to_have_count(0)

    expect(page.get_by_role("button", name="Undo", exact=True)).to_be_enabled()
    page.get_by_role("button", name="Revert hunk").last.click()
    expect(page.locator("#review")).not_to_contain_text("888")
    assert source.read_text() == "import os\n" + LINES.replace("= 2\n", "= 222\n")
    user.click("Undo")
    user.see("888", "#review")
    model.always("Seen.")
    user.turn("Go on")
    assert "undid their revert, so the change is back in: app.py" in model.requests[-1].text
    assert "undid your changes" not in model.requests[-1].text

    page.set_viewport_size({"width": 390, "height": 800})
    user.click("Rewind")
    expect(page.get_by_role("dialog", name="Rewind to before…")).to_be_visible()
    page.keyboard.press("Escape")
    user.click("Commit…")
    page.get_by_label("Commit message").fill("Raise two values")
    page.get_by_role("checkbox", name="new.html").uncheck()
    page.reload()
    user.click("Commit…")
    expect(page.get_by_role("checkbox", name="new.html")).not_to_be_checked()

    (late := harness.work / "late.txt").write_text("Written while the dialog is open")
    page.evaluate("dispatchEvent(new Event('focus'))")
    user.see("late.txt", "#commit-files")
    user.click("Commit")
    user.see("late.txt changed after this dialog opened", "#commit-problem")
    late.unlink()
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(page.locator("#commit-files")).not_to_contain_text("late.txt")
    user.click("Cancel")
    user.click("Commit…")
    expect(page.locator("#commit-problem")).to_have_count(0)
    user.click("Commit")
    expect(page.locator("#review")).not_to_contain_text("app.py")
    assert harness.git("status", "--short").strip() == "?? new.html"

    (harness.work / "new.html").write_text("mine")
    user.click("Revert new.html")
    user.see("has changed since it was shown", "#toasts")
    user.see("mine", "#review")
    user.click("Revert new.html")
    user.see("Nothing to commit", "#review")


def test_a_comment_is_typed_on_while_its_file_changes(user, harness, model):
    (source := harness.work / "app.py").write_text(LINES)
    harness.git("add", ".")
    harness.git("commit", "-qm", "Start")
    model.script(run("sed -i 's/= 2$/= 222/; s/= 28$/= 888/' app.py"), "Changed.")
    page = user.open()
    user.turn("Change it")
    page.locator("#opens-review").click()
    page.locator("ins.line", has_text="222").click(position={"x": 20, "y": 8})
    page.keyboard.type("Too ")
    source.write_text("import os\n" + source.read_text())
    page.evaluate("dispatchEvent(new Event('focus'))")
    user.see("import os", "#review")
    page.keyboard.type("large")
    expect(page.locator(".comment textarea")).to_have_value("Too large")
    expect(user.draft).to_have_value("")


def test_a_comment_stays_with_its_line_among_equal_ones(user, harness, model, shop):
    def function(name):
        return f"def {name}():\n    return None\n\n"

    (source := harness.work / "new.py").write_text(function("load") + function("save"))
    model.script("Hello.", "Noted.")
    page = user.open()
    user.turn("Hello")
    page.locator("#opens-review").click()
    page.locator("[data-path='new.py'] ins[data-line='5']").click(position={"x": 20, "y": 8})
    page.keyboard.type("Return the path")
    source.write_text("import os\nimport sys\n\n" + source.read_text())
    page.reload()
    expect(page.get_by_label("Comment on new.py, line 8")).to_have_value("Return the path")
    user.click("Send to the agent")
    user.see("Noted.")
    assert "new.py:8" in model.requests[-1].text


def test_a_rewind_of_a_revert_leaves_the_composer_empty(user, harness, model, shop):
    model.script(run("echo 1 > new.txt"), "One.")
    page = user.open()
    user.turn("First")
    page.locator("#opens-review").click()
    user.click("Revert new.txt")
    user.see("Reverted new.txt", "#toasts")
    expect(page.get_by_role("button", name="Undo", exact=True)).to_be_enabled()
    user.draft.press("ArrowUp")
    expect(user.draft).to_have_value("First")
    user.draft.fill("")
    page.get_by_role("button", name="Rewind to before this").nth(1).press("Enter")
    user.click("The conversation and the files")
    user.see("Undid turn 2")
    assert (harness.work / "new.txt").exists()
    expect(user.draft).to_have_value("")


def test_a_file_that_is_listed_twice_counts_once(user, harness, model):
    (source := harness.work / "app.py").write_text(LINES)
    model.script(run("sed -i 1d app.py"), "One.", run("sed -i '$d' app.py"), "Two.")
    page = user.open()
    user.turn("Drop the first")
    source.write_text(source.read_text().replace("= 15", "= 0"))
    user.turn("Drop the last")
    page.locator("#opens-review").click()
    user.click("This thread", role="link")
    expect(page.locator("#review-files .file")).to_have_count(2)
    expect(page.locator("#review-files summary.facts")).to_have_text("1 file +0 −2")


def test_a_rewind_says_which_files_it_left_and_keeps_the_earlier_summaries(
    user, harness, model, shop
):
    model.script(run("echo 1 > first.txt"), "One.", run("echo 2 | tee a.txt b.txt"), "Two.")
    page = user.open()
    user.turn("First")
    user.turn("Second")
    (harness.work / "a.txt").write_text("2\nmine\n")
    page.get_by_role("button", name="Rewind to before this").last.press("Enter")
    user.click("The conversation and the files")
    conversation = page.get_by_role("region", name="Conversation")
    expect(conversation).not_to_contain_text("Two.")
    for text in "Undid part of turn 2", "left a.txt", "deleted b.txt", "1 file changed":
        expect(conversation).to_contain_text(text)
    expect(user.draft).to_have_value("Second")
    page.set_viewport_size({"width": 390, "height": 800})
    report = conversation.locator(".note .scrolls")  # It has the long path of the other version.
    assert report.evaluate("box => box.scrollWidth <= box.clientWidth")


def test_lists_of_files_say_which_are_new_deleted_or_moved(user, harness, model):
    (harness.work / "old.py").write_text(LINES)
    (harness.work / "gone.txt").write_text("Gone\n")
    harness.git("add", ".")
    harness.git("commit", "-qm", "Start")
    model.script(run("mv old.py moved.py; rm gone.txt; echo Fresh > fresh.txt"), "Tidied.")
    page = user.open()
    user.turn("Tidy up")
    harness.git("add", ".")
    page.locator("#opens-review").click()
    user.click("Commit…")
    for place in (".changes", "#commit-files"):
        for row in ("moved.py moved from old.py", "gone.txt deleted", "fresh.txt new"):
            user.see(row, place)


def test_a_comment_on_the_last_line_in_sight_is_not_covered(user, harness, model):
    (harness.work / "app.py").write_text(LINES * 4)
    harness.git("commit", "--allow-empty", "-qm", "Start")
    model.script("Hello.")
    page = user.open()
    user.turn("Hi")
    page.locator("#opens-review").click()
    line = page.locator("ins.line[data-line='60']")
    line.evaluate("line => line.scrollIntoView({block: 'end'})")
    line.click(position={"x": 20, "y": 8})
    box = page.locator("#review .comment")
    box.evaluate("box => box.scrollIntoView({block: 'end'})")
    page.keyboard.type("Too large")
    user.see("1 comment", "#comments-footer")
    field, footer = (
        each.bounding_box() for each in (box.locator("textarea"), page.locator("#comments-footer"))
    )
    assert field["y"] + field["height"] <= footer["y"]
