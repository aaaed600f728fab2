import json
from pathlib import Path

from tests.support.model.calls import run

TASKS = Path(__file__).parents[3] / "examples" / "tasks.jsonl"


def edit(file, *changes):
    replaced = "".join(f".replace({old!r}, {new!r})" for old, new in changes)
    script = f"text = open({file!r}).read(){replaced}; open({file!r}, 'w').write(text)"
    return f"python3 - <<'END'\n{script}\nEND"


SOLUTIONS = {
    "hello": "echo hello > hello.txt",
    "folder": "mkdir archive; touch archive/index.txt",
    "delete": "rm old.txt",
    "rename": "mv draft.txt final.txt",
    "append": "echo 'Pay the rent' >> todo.txt",
    "filter": "grep ERROR events.txt > errors.txt",
    "sort": "sort -u -o fruit.txt fruit.txt",
    "typo": edit("draft.txt", ("Teh", "The"), ("teh", "the")),
    "port": edit("settings.ini", ("8000", "9000")),
    "total": "awk -F, '{sum += $2} END {print sum}' spending.csv > total.txt",
    "greeting": edit("words.py", ("Helo", "Hello")),
    "average": edit("numbers_kit.py", ("(len(values) + 1)", "len(values)")),
    "word-count": edit("words.py", ('split(" ")', "split()")),
    "median": edit(
        "numbers_kit.py",
        ("ordered[len(ordered) // 2]", "(ordered[(m := len(ordered) // 2)] + ordered[~m]) / 2"),
    ),
    "pages": edit(
        "pages.py",
        ("len(items) // per_page", "-(-len(items) // per_page)"),
        ("number * per_page", "(number - 1) * per_page"),
    ),
    "split-bill": edit(
        "numbers_kit.py",
        ("[cents // people] * people", "[(cents + n) // people for n in range(people)]"),
    ),
    "bookings": edit("bookings.py", ("[0], end)", "[0], max(end, merged[-1][1]))")),
    "settings": edit("settings.py", ("[key].update(value)", "[key] = settings[key] | value")),
    "cache": edit(
        "cache.py",
        (
            "return self.entries.get(key)",
            "if key in self.entries:\n"
            "            self.put(key, self.entries[key])\n"
            "        return self.entries.get(key)",
        ),
        ("if len(", "self.entries.pop(key, None)\n        if len("),
    ),
    "build-order": edit(
        "builds.py",
        (
            "if target in seen:",
            "if target in order:\n            return\n        if target in seen:",
        ),
    ),
}


def test_every_example_fails_untouched_and_passes_once_solved(batch, model):
    ids = {task["prompt"]: task["id"] for task in map(json.loads, TASKS.read_text().splitlines())}

    def solve(request):
        solution = SOLUTIONS[ids[request.texts("user")[-1]]]
        return "Done." if request.outputs else run(solution)

    batch.file = TASKS
    for reply, passed in (("I did nothing.", False), (solve, True)):
        model.always(reply)
        batch.run("--retry-failed")
        verdicts = {id: result["passed"] for id, result in batch.results().items()}
        assert verdicts == dict.fromkeys(SOLUTIONS, passed)
