"""Has the real Codex record threads in a scratch home. Run as a program: it leaves the network.

Arguments: the program, the user's home, the workspace. It prints, by thread name, the thread's id
and the input of the last request that Codex made for it, which is after it copied its home to
`.codex-before`.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from bench.agents import find_codex
from bench.system import leave_the_network
from tests.support.model import ScriptedModel, stall, think
from tests.support.model.calls import patch, run
from tests.support.rpc import over_stdio


def record(codex, model, work):
    def turn(thread, text, *replies):
        model.script(*replies)
        return codex.turn(thread, text)["id"]

    first = codex.call("thread/start", cwd=str(work), approvalPolicy="never")["thread"]["id"]
    looking = [think("Look first."), run("echo kettle-$((6*7))")]
    turn(first, "Make tea", looking, patch("*** Add File: tea.txt\n+oolong"), "Tea is made.")
    model.script(stall())
    stopped = codex.start(first, "Now stop half way")
    model.wait_for_requests(4)
    codex.call("turn/interrupt", threadId=first, turnId=stopped)
    codex.end()
    regret = turn(first, "A regretted request", "A regretted answer.")
    codex.call("thread/revert", threadId=first, beforeTurnId=regret)
    turn(first, "Add milk", "Milk is in.")
    codex.call("thread/name/set", threadId=first, name="tea")

    fork = codex.call("thread/fork", threadId=first, approvalPolicy="never")["thread"]["id"]
    model.script("We made tea with milk.")
    codex.call("thread/compact/start", threadId=fork)
    codex.end()
    turn(fork, "Add sugar", "Sugar is in.")
    turn(first, "Add lemon", "Lemon is in.")
    return {"tea": first, "fork": fork}


def main(program, home, work):
    leave_the_network()
    agent = find_codex(program)
    with ScriptedModel() as model:
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": work}
        env = agent.set_up_home(home, model.url)
        with subprocess.Popen([agent.program, "app-server"], env=env, **options) as process:
            try:
                codex = over_stdio(process).initialize()
                threads = record(codex, model, work)
                shutil.copytree(home / ".codex/sessions", home / ".codex-before/sessions")
                shutil.copy(home / ".codex/session_index.jsonl", home / ".codex-before")
                report = {}
                for name, thread in threads.items():
                    model.script("Done.")
                    codex.turn(thread, "Go on")
                    report[name] = {"id": thread, "input": model.requests[-1].body["input"]}
            except BaseException:
                process.kill()
                raise
    print(json.dumps(report))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
