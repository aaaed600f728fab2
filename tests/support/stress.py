"""A seeded stress test of one thread: interrupts, steers, the queue, goals, hang-ups and kills."""

import itertools
import json
import random
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import trio

from tests.support.embedded import drive
from tests.support.harness import Harness
from tests.support.model import (
    ScriptedModel,
    cut,
    delay,
    http_error,
    say,
    think,
    unfinished,
)
from tests.support.model.calls import patch, run
from tests.support.rpc import serving
from tests.support.trees import contents, write, write_tree
from tests.support.waiting import wait_until
from triode.actors.server.client import Question
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import items, notifications, queue, requests
from triode.pipeline.protocol.goals import GoalUpdated, ThreadGoalClear, ThreadGoalGet
from triode.pipeline.protocol.questions import Approval
from triode.pipeline.protocol.threads import GoalTerms
from triode.pipeline.protocol.worktrees import WorktreeCreate, WorktreeMerge

WINDOW = 8000  # Small, so that a compaction is often under way.
ROUNDS_PER_SESSION = 12
SESSIONS_PER_WORKTREE_KILL = 8
TREE = "setsid sleep 300 & sleep 0.02; echo {}"
CHECK = TREE.format("checked") + "; test $(cat f? | cksum | cut -c2) -lt 6"


class StressTest:
    def __init__(self, harness, seed):
        self.harness = harness
        self.random = random.Random(seed)
        self.counts = Counter()
        self.thread_id = self.worktree = None
        self.shown = set()  # Every message that a client was told is complete.
        self.typed = Counter()
        self.commands = set()  # The ids of those in the queue.
        self.goal = None  # As clients were last told of it.
        self._kills = itertools.cycle([self._kill_exec, self._kill_server])
        self._model_random = random.Random(-seed)
        harness.configure(f"model_context_window = {WINDOW}")
        harness.model.always(self._reply)

    async def run(self, rounds):
        descriptors = None
        while self.counts["round"] < rounds:
            await self._session()
            self.counts.update(["round", "kill"])
            await trio.to_thread.run_sync(next(self._kills))
            if self.counts["kill"] % SESSIONS_PER_WORKTREE_KILL == 2:
                await trio.to_thread.run_sync(self._kill_worktree_commands)
            self.harness.check_nothing_is_left()
            assert not self.harness.model.rejections
            self.harness.model.requests.clear()
            descriptors = descriptors or _descriptors()
            _check_none_beyond(descriptors)
        await self._check_nothing_was_lost()

    def _reply(self, request):
        rng = self._model_random
        mark = rng.getrandbits(48)
        if request.asks_for_summary:
            return rng.choice(
                [[delay(0.02), say(f"summary {mark}")], say(""), http_error(400, "no")]
            )
        parts = [
            run(f"echo {mark}; seq 900"),
            run(TREE.format(mark)),
            run(f"echo {mark}", sandbox_permissions="require_escalated"),
            patch(f"*** Add File: f{mark % 5}\n+{mark}"),
            think(f"thought {mark}"),
            delay(0.01),
        ]
        ending = [unfinished(say("never finished")), cut()] if rng.random() < 0.04 else []
        work = rng.sample(parts, rng.randint(1, 4)) if rng.random() < 0.65 else []
        return [say("said ", str(mark)), *work, *ending]

    async def _session(self):
        tasks = trio.lowlevel.current_statistics().tasks_living
        async with drive(self.harness, resume=self.thread_id) as thread:
            self.thread_id = thread.id
            worktree = await self._enter_worktree(thread) if self.counts["kill"] % 3 == 1 else None
            await self._check_goal_was_kept(thread)
            await self._empty_queue(thread)
            for _ in range(ROUNDS_PER_SESSION - 3):
                await self._round(thread, self.random.choice(["interrupt", "interrupt", "steer"]))
                thread.check_items_are_paired()
                assert not self.harness.processes("sleep")
            if worktree:
                await self._merge(thread, worktree)
            await self._round(thread, "hang up")
            await self._edit_queue(thread)
        assert trio.lowlevel.current_statistics().tasks_living == tasks
        self.shown |= {item.text for item in thread.items(items.AgentMessage) if item.text}
        self.counts["check"] += sum(item.is_check for item in thread.items(items.CommandExecution))
        self.counts["compaction"] += len(thread.items(items.ContextCompaction))

    async def _enter_worktree(self, thread):
        self.worktree = await thread.call(WorktreeCreate())
        await thread.call(requests.ThreadSettingsUpdate(thread.id, cwd=self.worktree.cwd))
        return self.worktree

    async def _merge(self, thread, worktree):
        """Whatever the interrupts left there comes back, beside what the user wrote meanwhile."""
        self.counts["merge"] += 1
        mine = {f"mine {worktree.name}": b"typed meanwhile"}
        write_tree(self.harness.work, mine)
        await thread.call(requests.ThreadSettingsUpdate(thread.id, cwd=worktree.source_cwd))
        await thread.call(WorktreeMerge(thread.id, worktree.name))
        await thread.next(notifications.TurnCompleted)
        self.typed[f"/worktree merge {worktree.name}"] += 1
        assert _files(self.harness.work) == _files(Path(worktree.root)) | mine

    def _kill_worktree_commands(self):
        """One dies as it merges, and one as it copies the project."""
        work, root, name = self.harness.work, Path(self.worktree.root), self.worktree.name
        new = {f"{name}/{number}": b"%d" % number * 999 for number in range(200)}
        write_tree(root, new)
        write(work / "mine", "typed meanwhile")
        before = _files(work)
        self._kill_at((work / name / "1").exists, "worktree", "merge", name)
        assert before.items() <= _files(work).items() <= (before | new).items()
        self.harness.run("worktree", "merge", name)
        copies = root.parents[1]
        self._kill_at(lambda: any(copies.glob("killed/*/*")), "exec", "--worktree", "killed")
        self.harness.run("worktree", "remove", name)
        assert _files(work) == before | new
        self.counts["kill in a merge"] += 1

    def _kill_at(self, condition, *arguments):
        with self.harness.start(*arguments) as process:
            while process.poll() is None and not condition():
                time.sleep(0.002)
            process.kill()

    async def _round(self, thread, action):
        self.counts["round"] += 1
        await self._type(thread, GoalTerms(CHECK) if self.random.random() < 0.2 else None)
        running, countdown = {thread.turn_id}, self.random.randrange(16)
        while running:
            event = await thread.next(object)
            if isinstance(event, Question) and (countdown or action == "steer"):
                self.counts["approval"] += 1
                event.reply.send(Approval(self.random.choice(["accept", "decline", "cancel"])))
            if isinstance(event, GoalUpdated):
                self.goal = event.goal
            if isinstance(event, notifications.TurnCompleted):
                error = event.turn.error
                assert not error or "still fails" in error.message, error
                running.discard(event.turn.id)
            if (countdown := countdown - 1) != -1 or not running:
                continue
            self.counts[action] += 1
            await trio.sleep(self.random.random() * 0.01)
            if action == "hang up":
                return
            if action == "steer":
                await self._type(thread)
                running.add(thread.turn_id)
            else:
                await thread.call(requests.TurnInterrupt(thread.id, thread.turn_id))

    async def _edit_queue(self, thread):
        """A turn may be running or not, so any message may leave the queue between two edits."""
        rng, added = self.random, {}
        for is_command in rng.sample([False, False, False, True], 4):
            text = "/status" if is_command else self._new_prompt()
            add = queue.QueueAdd(thread.id, text, (items.TextInput(text),), is_command)
            key = (await thread.call(add)).queued_submission.id
            if is_command:
                self.commands.add(key)
            else:
                added[key] = text
        updated, deleted = rng.sample(list(added), 2)
        with suppress(TriodeError):
            text = f"{added[updated]}, edited"
            await thread.call(queue.QueueUpdate(thread.id, updated, (items.TextInput(text),)))
            self.typed.update({text: 1, added[updated]: -1})
            self.counts["queue update"] += 1
        if (await thread.call(queue.QueueDelete(thread.id, deleted))).deleted:
            self.typed[added[deleted]] -= 1
        order = [each.id for each in await self._queued(thread)]
        with suppress(TriodeError):
            await thread.call(queue.QueueReorder(thread.id, tuple(rng.sample(order, len(order)))))
            self.counts["queue reorder"] += 1

    async def _empty_queue(self, thread):
        """As a front end does, and with interrupts. The last turn may still be running."""
        self.counts["round"] += 1
        while waiting := await self._queued(thread):
            if (first := waiting[0]).is_command:
                assert (await thread.call(queue.QueueDelete(thread.id, first.id))).deleted
                self.commands.remove(first.id)
                continue
            with suppress(TriodeError):  # It has followed the last turn by itself.
                await thread.call(queue.QueueStart(thread.id, first.id))
                self.counts["queue start"] += 1
            event = await thread.next(object)
            if isinstance(event, Question):
                event.reply.send(Approval("accept"))
            elif isinstance(event, notifications.TurnEvent) and self.random.random() < 0.2:
                with suppress(TriodeError):  # That turn has ended.
                    await thread.call(requests.TurnInterrupt(thread.id, event.turn_id))

    async def _queued(self, thread):
        waiting = (await thread.call(queue.QueueList(thread.id))).data
        assert {each.id for each in waiting if each.is_command} == self.commands
        return waiting

    async def _type(self, thread, goal=None):
        await thread.start(self._new_prompt(), goal=goal)

    async def _check_goal_was_kept(self, thread):
        """A later prompt may have replaced it just before a hang-up."""
        kept = (await thread.call(ThreadGoalGet(thread.id))).goal
        if self.goal:
            typed = list(self.typed)
            assert kept.check == CHECK
            assert typed.index(kept.objective) >= typed.index(self.goal.objective)

    def _new_prompt(self):
        """Its sender waits for the acknowledgement, after which it must never be lost."""
        self.typed[text := f"typed {len(self.typed)}"] += 1
        return text

    def _kill_server(self):
        """As soon as it has acknowledged input that steers a turn."""
        with serving(self.harness, "stdio", exit_code=-signal.SIGKILL) as server:
            rpc = server.client()
            rpc.call("thread/resume", threadId=self.thread_id, excludeTurns=True)
            first = rpc.start(self.thread_id, self._new_prompt())
            for _ in range(self.random.randrange(12)):
                if rpc.seen("turn/completed") or "id" in rpc.read():
                    break  # Nothing more may come: the turn is over, or waits for an approval.
            if self.random.random() < 0.5:
                queued = {"input": [{"type": "text", "text": self._new_prompt()}]}
                rpc.call(
                    "thread/queue/add", threadId=self.thread_id, clientUserMessageId="", **queued
                )
            second = rpc.start(self.thread_id, self._new_prompt())
            server.process.kill()
        self.counts["kill after steering"] += first == second
        self.shown |= {item["text"] for item in rpc.items("agentMessage") if item["text"]}

    def _kill_exec(self):
        arguments = ("exec", "--json", "resume", self.thread_id, "killed")
        with self.harness.start(*arguments, stderr=subprocess.DEVNULL) as process:
            lines = [process.stdout.readline() for _ in range(self.random.randint(1, 8))]
            process.kill()
            lines += process.stdout
        seen = (json.loads(line).get("item", {}) for line in lines if line.endswith("\n"))
        self.shown |= {item["text"] for item in seen if item.get("type") == "agent_message"}

    async def _check_nothing_was_lost(self):
        self.harness.model.always("the end")
        async with drive(self.harness, resume=self.thread_id) as thread:
            await self._check_goal_was_kept(thread)
            await thread.call(ThreadGoalClear(thread.id))
            for each in await self._queued(thread):
                assert (await thread.call(queue.QueueDelete(thread.id, each.id))).deleted
                self.typed[each.input[0].text] -= not each.is_command
            assert (await thread.turn("killed")).status == "completed"
            read = await thread.call(requests.ThreadRead(thread.id, include_turns=True))
        stored = [item for turn in read.thread.turns for item in turn.items]
        assert self.shown <= {item.text for item in stored if isinstance(item, items.AgentMessage)}
        typed = Counter(item.text for item in stored if isinstance(item, items.UserMessage))
        del typed["killed"]
        assert typed == self.typed
        assert not self.harness.model.rejections, self.harness.model.rejections
        assert not (left := list(self.harness.temp.rglob("*/*"))), left


def _files(root):
    return contents(root, skip=".git")


def _descriptors():
    """Files by their path, and pipes and sockets by their kind."""
    found = Counter()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            found[re.sub(r":\[\d+]", "", str(link.readlink()))] += 1
    return found


def _check_none_beyond(descriptors):
    # The model's ends of the sockets close in threads of this process, in their own time.
    with suppress(AssertionError):
        wait_until(lambda: _descriptors() <= descriptors, seconds=10)
    assert not (leaked := _descriptors() - descriptors), leaked


def main(folder, seed, rounds):
    with ScriptedModel() as model:
        stress = StressTest(Harness(Path(folder), model), int(seed))
        trio.run(stress.run, int(rounds))
    print(json.dumps(stress.counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
