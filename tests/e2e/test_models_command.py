import json


def test_models_are_listed_with_their_facts(harness, model):
    names = [{"id": "gpt-5.5"}, {"id": "scripted", "max_model_len": 9000}, {"id": "x\x1b[2J\ny"}]
    model.pages["/v1/models"] = {"data": names}
    rows = [line.split() for line in harness.run("models").stdout.splitlines()]
    assert rows[1] == ["*", "scripted", "scripted", "9,000", "yes", "function", "any"]
    assert rows[2][:5] == ["gpt-5.5", "scripted", "272,000", "yes", "freeform"]
    assert len(rows) == 4
    assert "\x1b" not in "".join(rows[3])


def test_the_json_form_has_the_users_corrections(harness, model):
    model.pages.clear()
    harness.configure("models.scripted.images = false")
    listed = json.loads(harness.run("models", "--json").stdout)
    assert (listed["name"], listed["facts"]["images"]) == ("scripted", False)
