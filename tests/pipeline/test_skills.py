from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from triode.pipeline.errors import TriodeError
from triode.pipeline.memory import with_note
from triode.pipeline.prompt.context import layer_bytes
from triode.pipeline.skills import catalogue, fill_arguments, parse_skill, skills_in

quick = settings(max_examples=100)


def parsed(text, folder="pdf", plugin=None):
    return parse_skill(text, Path("/skills", folder, "SKILL.md"), "user", plugin)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "fields",
    [
        "description: Use when: fixing #12",
        'description: "Use when: fixing #12"',
        "description: 'Use when: fixing #12' # A remark.",
        "description: Use when: fixing #12 # A remark.",
        "description: >-\n  Use when:\n  fixing #12",
        "description: |\n  Use when:\n  fixing #12\nmetadata:\n  name: other",
        "description:\n  Use when:\n\tfixing #12\n# A remark.\nargument-hint: [a] [b]",
        "Description :Use when: fixing #12  \n\nallowed-tools:\n- Bash\nbroken: [",
    ],
)
def test_front_matter_loads_as_people_write_it(fields, end):
    skill = parsed(f"\n--- \n{fields}\n---\n\nBody\n---\nmore\n".replace("\n", end))
    assert (skill.name, skill.description) == ("pdf", "Use when: fixing #12")
    assert skill.body == "Body\n---\nmore"


def test_values_stay_text_and_names_become_one_word():
    skill = parsed('---\nname: PDF tools\ndescription: "No" is an answer\n---\n', plugin="office")
    assert (skill.name, skill.description) == ("office:PDF-tools", '"No" is an answer')


def test_a_file_with_no_description_is_described_by_its_first_line_of_prose():
    assert parsed("# Title\n\nMerges files.\nMore.").description == "Merges files."


@quick
@given(st.lists(st.sampled_from([*"\n\n'\":#|>[{&*! \\é", "description:", "name:", "---"])))
def test_no_front_matter_is_fatal(pieces):
    assert parsed(f"---\n{''.join(pieces)}\n---\nBody").body.endswith("Body")


@quick
@given(st.integers(1, 120), st.text("ab 茶", min_size=1, max_size=400))
def test_the_catalogue_is_bounded_and_begins_with_the_nearest(count, words):
    text = catalogue([parsed(f"x{words}", f"茶{number}") for number in range(count)], 1000)
    assert layer_bytes(text) <= 1000
    assert "茶0" in text
    assert f"茶{count - 1}" in text or f"finds all {count}" in text


def test_only_a_whole_name_after_a_dollar_names_a_skill():
    skills = [parsed("x", "path"), parsed("x", "pdf"), parsed("x", "soup", "kitchen")]

    def named(text):
        return [skill.name for skill in skills_in(text, skills)]

    assert named("Use $Pdf, then ($soup).") == ["pdf", "kitchen:soup"]
    assert named("$kitchen:soup: go") == ["kitchen:soup"]
    assert named("echo $PATH, a$pdf, $$pdf, $pdf-x, pdf") == []


def test_a_prompts_placeholders_are_filled_once():
    template = "$1|$2|$FILE|$ARGUMENTS|$$1|$HOME|$3|$100"
    assert (
        fill_arguments(template, "'$2 x' FILE=a") == "$2 x|FILE=a|a|'$2 x' FILE=a|$1|$HOME|$3|$100"
    )
    assert fill_arguments("$1", "don't stop") == "don't"


def test_a_note_is_added_once_and_the_users_text_stays():
    text = with_note("# Mine\r\n- Use make", "Tests need\nDocker", "")
    assert text == "# Mine\r\n- Use make\r\n- Tests need Docker\r\n"
    assert with_note(text, "Tests need Docker", "") == text
    assert with_note(text, "Use just", "make") == "# Mine\r\n- Tests need Docker\r\n- Use just\r\n"
    with pytest.raises(TriodeError, match="matches 3"):
        with_note(text, "", "e")
    with pytest.raises(TriodeError, match="full"):
        with_note("x" * 2**16, "more", "")
