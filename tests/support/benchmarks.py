"""A small SWE-bench row and a small Harbor task, each in its published form."""

import json
import subprocess

from tests.support.images import make_root
from tests.support.trees import write_tree

BUGGY, FIXED = "add() { echo $(($1 - $2)); }\n", "add() { echo $(($1 + $2)); }\n"
# It prints pytest's summary, for tests that are lines such as `test_sum 1 2 3`.
_RUNNER = """#!/bin/sh
. /testbed/calc.sh; . /testbed/built.sh; status=0
while read name a b sum; do
    if [ "$(add $a $b)" = $sum ]; then echo "PASSED $2::$name"
    else echo "FAILED $2::$name - wrong"; status=1; fi
done < $2
exit $status
"""
_TEST_PATCH = """\
diff --git a/tests/test_calc.py b/tests/test_calc.py
--- a/tests/test_calc.py
+++ b/tests/test_calc.py
@@ -1 +1,2 @@
 test_zero 1 0 1
+test_sum 1 2 3
"""
_EVAL_SCRIPT = """\
#!/bin/bash
set -uxo pipefail
cd /testbed
git checkout {commit} tests/test_calc.py
git apply -v - <<'EOF_1'
{patch}
EOF_1
: '>>>>> Start Test Output'
pytest -rA tests/test_calc.py
: '>>>>> End Test Output'
git checkout {commit} tests/test_calc.py
"""


def swebench_instance(root):
    """Makes the image's files in `root`, with a later commit that has the fix. Returns its row."""
    testbed = {"calc.sh": BUGGY, "tests/test_calc.py": "test_zero 1 0 1\n"}
    testbed |= {".gitignore": "built.sh\n", "built.sh": ":\n"}
    files = {f"testbed/{name}": text for name, text in testbed.items()}
    make_root(root, files | {"bin/pytest": _RUNNER}, programs=("bash", "git"))
    (root / "bin/pytest").chmod(0o755)

    def git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(
            ["git", *identity, *arguments], cwd=root / "testbed", text=True
        )

    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Start")
    commit = git("rev-parse", "HEAD").strip()
    (root / "testbed/calc.sh").write_text(FIXED)
    git("commit", "-qam", "The fix")
    git("checkout", "-q", commit)
    return {
        "instance_id": "example__calc-1",
        "repo": "example/calc",
        "version": "1.0",
        "base_commit": commit,
        "problem_statement": "add subtracts.",
        "hints_text": "",
        "patch": git("diff", "HEAD", "@{-1}"),
        "test_patch": _TEST_PATCH,
        "FAIL_TO_PASS": json.dumps(["tests/test_calc.py::test_sum"]),
        "PASS_TO_PASS": json.dumps(["tests/test_calc.py::test_zero"]),
        "eval_script": _EVAL_SCRIPT.format(commit=commit, patch=_TEST_PATCH),
        "log_parser": "parse_log_pytest",
        "eval_type": "pass_and_fail",
    }


TASK_TOML = """\
schema_version = "1.4"
[metadata]
difficulty = "easy"
[agent]
timeout_sec = 300
[verifier]
timeout_sec = 60
env = { WANTED = "${GREETING:-hello}" }
[environment]
env = { PORT = "80" }
"""
_DOCKERFILE = "FROM scratch\nCOPY root /\nWORKDIR /app\nRUN echo served > page\n"
# Half of the reward is for a file outside the working folder, and half for a running server.
_VERIFIER = """#!/bin/sh
reward=0
if [ "$(cat /etc/greeting)" = "$WANTED" ]; then
    reward=0.5
    printf 'GET /page HTTP/1.0\\r\\n\\r\\n' | nc 127.0.0.1 $PORT | grep -q served && reward=1
fi
echo $reward > /logs/verifier/reward.txt
"""


def harbor_task(folder, toml=TASK_TOML):
    write_tree(
        folder,
        {
            "task.toml": toml,
            "instruction.md": "<!-- a canary 123 -->\n\nGreet, and serve /app.\n",
            "environment/Dockerfile": _DOCKERFILE,
            "tests/test.sh": _VERIFIER,
            "solution/solve.sh": "#!/bin/sh\necho hello > /etc/greeting; httpd -p $PORT\n",
        },
    )
    return folder
