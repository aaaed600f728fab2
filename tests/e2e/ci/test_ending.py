"""The last event of `exec --json`."""

import pytest

from tests.support.harness import events_in
from tests.support.model import http_error, say, usage
from tests.support.model.calls import run
from tests.support.trees import write


def ending(harness, *arguments, code=0):
    return events_in(harness.exec("--json", *arguments, code=code).stdout)[-1]


def test_it_has_the_runs_own_cost_and_every_changed_file(harness, model):
    harness.configure("models.scripted.price = {input = 1, output = 2}\nundo.max_file_bytes = 99")
    for name in ("edited", "gone", "old"):
        write(harness.work / name, name)
    script = "echo >>edited; rm gone; mv old new; seq 999 >large; touch brief; rm brief"
    model.script([run(script), usage(1000, 0)], [say("Done."), usage(1000, 500)])
    first = ending(harness, "Go")
    assert (first["reason"], first["cost"]) == ("completed", 0.003)
    assert sorted(first["changed_files"], key=lambda file: file["path"]) == [
        {"path": "edited", "kind": "update"},
        {"path": "gone", "kind": "delete"},
        {"path": "large", "kind": "add"},
        {"path": "new", "kind": "update", "old_path": "old"},
    ]
    model.script([run("true"), usage(1000, 0)])
    second = ending(harness, "resume", "--last", "--max-steps", "1", "More", code=3)
    assert (second["reason"], second["cost"], second["changed_files"]) == ("max_steps", 0.001, [])


@pytest.mark.parametrize("flag", ["--ephemeral", "--config=undo.enabled=false"])
def test_changes_that_nothing_recorded_are_not_called_none(harness, model, flag):
    model.script(run("touch made"), http_error(400, "No."))
    end = ending(harness, flag, "Go", code=1)
    assert (end["reason"], end["cost"], end["changed_files"]) == ("bad_request", None, None)


def test_the_cost_counts_an_answer_that_comes_before_the_list_price(harness, model):
    (harness.home / "config.toml").write_text(f'openai_base_url = "{model.url}"')
    model.script([say("Done."), usage(1000, 500)])
    harness.env["OPENAI_API_KEY"] = "key"
    assert ending(harness, "-m", "gpt-5.5", "Go")["cost"] > 0
