import csv
import io
from pathlib import PurePosixPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triode.pipeline.batch.tasks import Task, TaskReader, Template, folder_name
from triode.pipeline.errors import TriodeError


def read(text, template=None):
    reader = TaskReader(template and Template(template))
    return [task for _, task, _ in reader.tasks(reader.rows(io.StringIO(text, newline=None)))]


@pytest.mark.parametrize(
    "text",
    [
        'id,prompt,max_cost\n7,"a, b;\nc",1.5\n',
        'Prompt\r\n\r\nID ; PROMPT;Max cost;\r\n;;;\r\n7;"a, b;\r\nc";1,5;\r\n;;;\r\n',
        'sep=\t\nmax-cost\tid\tprompt\n1.5\t7\t"a, b;\nc"\nMax-Cost\tid\tprompt',
        '\n{"ID": 7, "prompt": "a, b;\\nc", "max_cost": 1.5, "check": null, "note": []}\r\n\r\n',
        '\n[\n {"ID": 7,\n "prompt": "a, b;\\nc", "Max cost": 1.5}\n]',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(text):
    assert read(text) == [Task(id="7", prompt="a, b;\nc", max_cost=1.5)]


def test_commands_that_a_spreadsheet_took_for_truth_values_are_commands_again():
    [task] = read("prompt,setup,check\nTRUE,TRUE,FALSE\n")
    assert (task.prompt, task.setup, task.check) == ("TRUE", "true", "false")


def test_one_column_keeps_its_commas_and_formulas():
    tasks = read('prompt\nFix it, prompt; now\n\n"=SUM(A1,""x"")"\n')
    assert [(t.id, t.prompt) for t in tasks] == [
        ("1", "Fix it, prompt; now"),
        ("2", '=SUM(A1,"x")'),
    ]


@given(
    st.lists(st.text('ab ,;\t"\n{}=', min_size=1).map("x{}x".format), min_size=1),
    st.sampled_from(",;\t"),
)
def test_any_prompts_survive_a_spreadsheet(prompts, delimiter):
    saved = io.StringIO()
    csv.writer(saved, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(prompts)])
    assert [task.prompt for task in read(saved.getvalue())] == prompts


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("Title\n\nid,prompt\na,x\nA,y\n", "row 5: its id 'A' is also that of row 4"),
        ("id,prompt\na,\n", "row 2: it has no prompt"),
        ("id,prompt\na,one, two\n", "row 2: too many cells"),
        ('id,prompt\na,"open\nb,x\n', "row 2: unexpected end"),
        ("prompt,Prompt\nx,y\n", "row 1: two columns"),
        ("prompt;max_tokens\nx;1.000\n", "row 2: max_tokens is 1.000, which reads in two ways"),
        ("prompt,max_time\nx,nan\n", "row 2: .*max_time"),
        ("id,question\na,x\n", "header with: prompt"),
        ('{"prompt": "x"}\n{"prompt": "x", "max_steps": 0}', "row 2: .*max_steps"),
        ('{"prompt": "x"}\n{"prompt"', "row 2: each line must be one JSON object"),
        ('[\n {"prompt": "x"}, 3\n]', "row 2: each element must be a JSON object"),
        ('[{"prompt": "x"},', "begins as a JSON array"),
        ('{"prompt": "x", "id": "a\\u001b"}', "row 1: .*control character"),
    ],
)
def test_an_error_names_its_row_and_cause(text, complaint):
    with pytest.raises(TriodeError, match=complaint):
        read(text)


def test_a_template_fills_in_text_once_and_leaves_other_braces():
    template = '{Bug title} {n} {{n}} {"a": {"b": 1}} {n.__class__}'
    [task] = read('{"bug_title": "{n}", "n": [1], "check": "echo {n}"}', template)
    assert task.prompt == '{n} [1] {n} {"a": {"b": 1}} {n.__class__}'
    assert task.check == "echo {n}"
    with pytest.raises(TriodeError, match="row 1: the template needs the column n"):
        read('{"bug_title": "x"}', template)


@given(st.lists(st.text("./\\%2EFa", min_size=1), min_size=2, max_size=2, unique=True))
def test_ids_get_distinct_folders_directly_inside(ids):
    first, second = map(folder_name, ids)
    assert first != second
    assert PurePosixPath(first).parts == (first,) != ("..",)
