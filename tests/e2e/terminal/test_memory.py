"""The user sees and changes what is remembered."""

from tests.support.terminal import ENTER, ctrl


def test_notes_are_added_edited_searched_and_forgotten(terminal_user):
    session = terminal_user.open()
    session.enter("/memory add Tests need Docker")
    session.see("- Tests need Docker")
    (notes,) = terminal_user.harness.home.glob("memories/*.md")

    def edit(*keys):
        session.enter("/memory edit")
        session.see("Edit a note")
        session.press(ENTER)
        session.see("Leave it empty")
        session.press(*keys, ENTER)

    edit(" or Podman")
    session.until(lambda: notes.read_text() == "- Tests need Docker or Podman\n")
    session.enter("/memory search podman")
    session.see("[saved note]")
    session.see_no("Edit a note")
    edit(ctrl("u"))
    session.see("No notes yet")
    assert notes.read_text() == ""
    session.quit()
