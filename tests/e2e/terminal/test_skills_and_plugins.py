"""Skills, custom prompts, plugins and notes in the terminal."""

from tests.support.extensions import plugin, skill, use
from tests.support.terminal import ENTER, TAB
from tests.support.trees import write


def test_skills_and_prompts_complete_and_the_commands_show_the_rest(terminal_user, model):
    home = terminal_user.harness.home
    skill(home / "skills", "pdf", "Merges documents.")
    plugin(home / "plugins/kitchen")
    write(home / "prompts/fix.md", "---\ndescription: Mends\nargument-hint: [bug]\n---\nFix $1.")
    model.script(use("save_memory", note="Prices are in cents"), "Merged.", "Fixed.")
    terminal = terminal_user.open()
    terminal.press("Use $p")
    terminal.see("Merges documents.")
    terminal.press(TAB)
    terminal.turn("now")
    assert "Use $pdf now" in model.requests[0].text and "BODY OF pdf" in model.requests[0].text

    terminal.press("/fi")
    terminal.see("/fix [bug]", "Mends")
    terminal.press(TAB)
    terminal.turn("12")
    assert model.requests[-1].texts("user")[-1].endswith("Fix 12.")

    terminal.enter("/plugins")
    terminal.see("kitchen 1.0", "Cooks.")
    terminal.enter("/memory")
    terminal.see("~/.triode/memories/shop-", "- Prices are in cents")
    terminal.enter("/skills")
    terminal.see("Use a skill")
    terminal.press("soup", ENTER)
    terminal.see("› $kitchen:soup")
