"""A batch in the harness, with a model that does as it is told."""

import json

from tests.support.model.calls import run


def obey(request):
    """Runs the prompt as a command, and answers with its output."""
    if request.outputs:
        return request.outputs[-1]
    return run(request.texts("user")[-1], yield_time_ms=300_000)


class Batch:
    def __init__(self, harness):
        self.harness = harness
        self.file = harness.folder / "tasks.jsonl"
        self.out = harness.folder / "out"
        harness.model.always(obey)
        (harness.work / "a.txt").write_text("one\n")
        harness.git("add", ".")
        harness.git("commit", "-qm", "Start")

    def write(self, *tasks):
        self.file.write_text("".join(f"{json.dumps(task)}\n" for task in tasks))

    def run(self, *flags, **options):
        return self.harness.run("batch", self.file, "--out", self.out, *flags, **options)

    def start(self, *flags, **options):
        return self.harness.start("batch", self.file, "--out", self.out, *flags, **options)

    def lines(self):
        results = self.out / "results.jsonl"
        whole = results.read_text().split("\n")[:-1] if results.exists() else []
        return [json.loads(line) for line in whole]

    def results(self):
        lines = self.lines()
        by_id = {line["id"]: line for line in lines}
        assert len(by_id) == len(lines), "a run was recorded twice"
        return by_id

    def prompts(self):
        """One for each time that a run began."""
        return [r.texts("user")[-1] for r in self.harness.model.requests if not r.outputs]
