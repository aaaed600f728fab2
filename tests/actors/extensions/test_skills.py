from tests.support.embedded import drive
from tests.support.extensions import skill, use
from tests.support.model import call
from tests.support.model.calls import edit, run
from tests.support.trees import write
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.extensions import SkillsList
from triode.pipeline.protocol.items import SkillInput, TextInput


async def test_the_body_comes_only_when_named_or_chosen(harness, model):
    skill(harness.work / ".agents/skills", "pdf", "Merges documents.")
    skill(harness.home / "skills", "pdf", "The user's own, which the project's hides.")
    skill(harness.user_home / ".agents/skills/office", "sheets")
    model.script("Hello.", "Done.", use("skill__sheets"), "Done.")
    async with drive(harness) as driver:
        for prompt in ("Hi", "Use $pdf.", "Add it up"):
            await driver.turn(prompt)
    first, named, _, chosen = model.requests
    assert "pdf: Merges documents.\nsheets: Does a thing." in first.text
    assert "BODY" not in first.text
    assert f"{harness.work}/.agents/skills/pdf.\n\nBODY OF pdf" in named.texts("user")[-1]
    assert "BODY OF sheets" in chosen.outputs[-1]
    assert chosen.text.count("Merges documents.") == 1
    driver.check_items_are_paired()


async def test_hundreds_of_skills_keep_the_first_request_small_and_are_found(harness, model):
    for number in range(300):
        skill(harness.home / "skills", f"chore-{number}", f"Tidies shelf {number}. " * 10)
    skill(harness.home / "skills", "zebra", "Rotates database credentials.")
    model.script(call("find_tools", query="rotate credentials"), use("skill__zebra"), "Done.")
    async with drive(harness) as driver:
        await driver.turn("Go")
    assert len(model.requests[0].raw) < 8 * 1024
    assert "zebra" not in model.requests[0].text
    found, read = model.requests[-1].outputs
    assert found.startswith('{"name":"skill__zebra"')
    assert "BODY OF zebra" in read


async def test_switches_hide_skills_and_an_input_names_one_by_its_file(harness, model):
    folder = harness.home / "skills"
    off = skill(folder, "off")
    manual = skill(folder, "manual", fields="disable-model-invocation: true\n")
    skill(folder, "quiet")
    write(folder / "quiet/agents/openai.yaml", "policy:\n  allow_implicit_invocation: false\n")
    harness.configure(f'skills.config = [{{path = "{off}", enabled = false}}]')
    model.script("Done.")
    inputs = (TextInput("$off $quiet"), SkillInput("other", str(manual)), SkillInput("x", "/no"))
    async with drive(harness) as driver:
        await driver.call(requests.TurnStart(driver.id, input=inputs))
        await driver.end()
        [listed] = (await driver.call(SkillsList())).data
    text = model.requests[0].text
    assert "<skills>" not in text and "BODY OF off" not in text
    assert "BODY OF quiet" in text and "BODY OF manual" in text
    assert driver.warnings() == ["There is no skill x at /no."]
    assert [s.enabled for s in listed.skills] == [True, False, True]


async def test_links_lead_to_skills_but_never_to_credentials(harness, model):
    secret = write(harness.user_home / ".aws/credentials", "SECRET")
    folder = harness.work / ".agents/skills"
    write(folder / "binary/SKILL.md", "").write_bytes(b"\xff\xfe")
    for link, goal in {
        folder / "leak/SKILL.md": secret,
        folder / "loop": folder,
        harness.home / "skills/shared": skill(harness.folder / "dotfiles", "shared").parent,
        harness.work / ".triode/prompts/leak.md": secret,
        harness.work / "api/AGENTS.md": secret,
    }.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(goal)
    model.script(run("ls api"), "Done.")
    async with drive(harness) as driver:
        await driver.turn("/leak $leak $shared")
        [listed] = (await driver.call(SkillsList())).data
    assert "SECRET" not in model.requests[-1].text
    assert "BODY OF shared" in model.requests[-1].text
    assert sum("out of the project" in warning for warning in driver.warnings()) == 3
    assert [s.name for s in listed.skills] == ["shared"]
    assert len(listed.errors) == 2


async def test_an_untrusted_project_gives_nothing(harness, model):
    skill(harness.work / ".agents/skills", "one")
    skill(harness.work / ".codex/skills", "two")
    write(harness.work / "api/AGENTS.md", "BODY OF api")
    harness.configure(f'projects."{harness.work}".trust_level = "untrusted"')
    model.script(run("ls api"), "Done.")
    async with drive(harness) as driver:
        await driver.turn("$one $two")
    assert "BODY" not in model.requests[-1].text


def test_a_custom_prompt_works_in_exec(harness, model):
    write(
        harness.home / "prompts/fix.md", "\ufeff---\r\ndescription: Fix\r\n---\r\nFix bug $1. $pdf"
    )
    write(harness.work / ".triode/prompts/fix.md", "The project's.")
    skill(harness.home / "skills", "pdf")
    model.script("Done.")
    harness.exec("/fix 12")
    typed, expanded, named = model.requests[0].texts("user")[-3:]
    assert (typed, expanded) == ("/fix 12", "/fix stands for:\n\nFix bug 12. $pdf")
    assert "BODY OF pdf" in named


async def test_a_folders_instructions_join_once_when_work_touches_it(harness, model):
    for folder in ("", "api", "api/v1", "web", "docs", "node_modules/x"):
        write(harness.work / folder / "AGENTS.md", f"RULES OF {folder}.")
        write(harness.work / folder / "a.txt", "old\n")
    reads = [run("cd api && cat v1/*.txt"), run("cat 'api/a.txt' node_modules/x/a.txt")]
    model.script(reads, edit("web/a.txt", "old", "new"), "Done.", run("ls api/v1"), "Done.")
    async with drive(harness) as driver:
        await driver.turn("Go")
    async with drive(harness, resume=driver.id) as driver:
        await driver.turn("Again")

    def rules(request):
        return [line[9:-1] for line in request.text.split("\n") if line.startswith("RULES OF")]

    assert rules(model.requests[0]) == [""]
    assert rules(model.requests[1]) == ["", "api", "api/v1"]
    assert rules(model.requests[-1]) == ["", "api", "api/v1", "web"]
