import pytest
from hypothesis import given
from hypothesis import strategies as st

from triode.actors.tools import capture
from triode.pipeline.folding import fold, prints_a_log
from triode.pipeline.redaction import Redactor

NOISE = [
    "tests/test_a.py::test_{n}[a b] PASSED                [ 12%]",
    "tests/test_{n}.py ....s...                           [ 12%]",
    "tests/test_a.py::test_{n} \n[gw1] [ 12%] PASSED tests/test_a.py::test_{n} ",
    "test_{n} (test_a.Sums.test_{n}) ... ok",
    "test_{n} (test_a.Sums.test_{n})\nAdds two numbers. ... ok",
    "    \x1b[32m✓\x1b[39m adds {n} (3 ms)\r",
    "    # Subtest: n{n}\n    ok {n} - n{n}\n      ---\n      duration_ms: 1.1\n      ...",
    "# adds {n}\nok 1 should be equal\nok 2 should be equal\n",
    "test sums::adds_{n} ... ok",
    "=== RUN   TestAdd{n}\n--- PASS: TestAdd{n} (0.00s)",
    "   Compiling crate{n} v1.0.{n}",
    "Collecting p{n}\n  Downloading p{n}.whl (1 kB)\n     ━━━━━━━━━━━━ 1.0/1.0 kB eta 0:00:00",
    "npm http fetch GET 200 https://packages.example.com/p{n} 12ms",
]
SIGNAL = [
    "tests/test_a.py::test_{n} FAILED                     [ 12%]",
    "tests/test_{n}.py ..F.....                           [ 12%]",
    "test_{n} (test_a.Sums.test_{n}) ... skipped 'no network'",
    "    ✕ adds {n} (3 ms)",
    "not ok {n} - adds",
    "# adds {n}\nok 1 should be equal\nnot ok 2 should be equal",
    "# Warning: {n} is slow\nok 1 should be equal",
    "test sums::adds_{n} ... FAILED",
    "--- FAIL: TestAdd{n} (0.00s)",
    "src/a.ts({n},5): error TS2322: Type 'string' is not assignable to type 'number'.",
    "npm http fetch GET 404 https://packages.example.com/p{n} 12ms",
    "npm warn deprecated p{n}@1.0.0: use another",
    "                    deeply_indented({n})",
]


def repeated(form, count=50):
    return "".join(form.format(n=n) + "\n" for n in range(count))


@pytest.mark.parametrize("form", NOISE)
def test_a_run_of_noise_becomes_a_line_that_says_where_it_was(form):
    first, marker, *rest = fold(f"begin\n{repeated(form)}50 done").text.split("\n")
    assert (first, rest[-1]) == ("begin", "50 done") and len(rest) < 7
    assert marker.startswith("[lines 2-") and " folded: " in marker


@pytest.mark.parametrize("form", SIGNAL)
def test_failures_and_warnings_stay_whole(form):
    assert fold(repeated(form)).text == repeated(form)


def test_a_failures_report_stays_whole_though_it_quotes_a_log():
    passing = repeated(NOISE[0])
    report = f"=== FAILURES ===\n{passing}=== 1 failed in 0.1s ===\n"
    assert fold(report + passing).text.startswith(f"{report}[lines 53-101 folded")


@pytest.mark.parametrize(
    "output",
    [
        "FAIL: test_a (a.A.test_a)\n" + "  same\n" * 9 + "- other\n",
        "+ [\n" + "+   0,\n" * 9,
        "@@ -1,50 +1,50 @@\n" + repeated(" ✓ step {n}") + " same\n" * 9,
    ],
)
def test_a_diff_stays_whole_whichever_tool_printed_it(output):
    assert fold(output).text == output


def test_the_comments_that_explain_a_failure_in_tap_are_not_taken_for_headings():
    failure = "not ok 1 adds\n# in file a.bats, line 3\n# got 4\n"
    assert fold(failure + repeated("ok {n} a\n# b")).text.startswith(f"{failure}[lines 4-")


def test_the_frames_of_a_recursion_are_given_once():
    folded = fold("  ● Error\n" + "  at a (a.js:1)\n  at b (a.js:2)\n" * 100 + "end\n")
    assert folded.text.split("\n")[3] == "[lines 4-201 folded: the 2 lines above, 99 more times]"
    assert folded.numbers == [1, 2, 3, 4, 202]


@given(st.lists(st.tuples(st.sampled_from([*NOISE, *SIGNAL, "same", ""]), st.integers(1, 6))))
def test_each_line_is_either_kept_under_its_number_or_named_by_a_marker(runs):
    output = "".join(repeated(form, count) for form, count in runs if "\x1b" not in form)
    text, numbers = fold(output)
    rebuilt, lines = [], output.splitlines()
    for line, number in zip(text.splitlines(), numbers, strict=False):
        assert number == len(rebuilt) + 1
        last = int(line.split()[1].split("-")[1]) if " folded: " in line else None
        rebuilt += lines[number - 1 : last] if last else [line]
    assert rebuilt == lines


@pytest.mark.parametrize(
    "script",
    [
        "cd api && timeout 60 .venv/bin/python -W error -m pytest -v 2>&1 | tail -50",
        "git diff --stat; CI=1 npx vitest run",
        "npx tape 'test/**/*.js'",
        "node node_modules/tape/bin/tape test/a.js",
        "uv run pytest",
        "bash scripts/test",
        "cargo test && go test ./...",
        "python manage.py test",
    ],
)
def test_the_output_of_tests_and_builds_is_a_log(script):
    assert prints_a_log(script)


@pytest.mark.parametrize(
    "script",
    [
        "cat pytest.log",
        "tail -n 500 test",
        "git diff && pytest",
        "pytest -v | grep PASSED",
        "rg ok tests; make test",
        'echo "$(cat expected)"; pytest',
        "python -c 'print(open(\"test\").read())'",
        "cargo run -- report",
        "ruff format --diff .",
        "pnpm exec grep ok",
        "pytest; git grep status",
        "pytest; git show --oneline",
        "pytest; git diff --stat -U3",
        "pytest; tail -n 50 < expected",
    ],
)
def test_a_script_that_may_print_a_file_a_search_or_a_diff_is_not(script):
    assert not prints_a_log(script)


@pytest.mark.parametrize("final", [True, False])
@pytest.mark.parametrize("passed", [1, 100, 5000])
def test_a_log_is_folded_once_and_saved_only_if_that_hides_something(
    tmp_path, monkeypatch, passed, final
):
    log, folds = "".join(f"test sums::adds_{n} ... ok\n" for n in range(passed)) + "FAILED\n", []
    monkeypatch.setattr(capture, "fold", lambda text: folds.append(text) or fold(text))
    (output := capture.Capture(10_000, lambda: tmp_path)).add(log.encode())
    folded = output.take_log(10_000, Redactor(bytes), final).folded
    assert folds == [log] and "FAILED" in folded and len(folded) < 500
    assert [file.read_text() for file in tmp_path.iterdir()] == [log] * (passed > 1)
