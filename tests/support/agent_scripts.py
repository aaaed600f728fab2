"""A script for each agent of a tree, whose requests come in no fixed order."""

import re
from collections import defaultdict, deque

from tests.support.model import call, http_error


class AgentScripts:
    def __init__(self, model):
        self.requests = defaultdict(list)
        self._scripts = defaultdict(deque)
        model.always(self._reply)

    def script(self, name, *replies):
        """`name` is "root", or a path below it such as "a/b"."""
        self._scripts[name].extend(replies)

    def last(self, name):
        return self.requests[name][-1]

    def _reply(self, request):
        name = ["root", *re.findall(r"You are the sub-agent /root/([\w/-]+)", request.text)][-1]
        self.requests[name].append(request)
        if not (script := self._scripts[name]):
            return http_error(400, f"the script of {name} has no more replies")
        if isinstance(waiting := script[0], until):
            if not all(text in request.text for text in waiting.texts):
                return wait()
            script.popleft()
        reply = script.popleft()
        return reply(request) if callable(reply) else reply


class until:
    """In a script: calls wait_agent until all these texts have arrived."""

    def __init__(self, *texts):
        self.texts = texts


def spawn(name, message="Do it.", **arguments):
    return call("spawn_agent", task_name=name, message=message, **arguments)


def wait():
    return call("wait_agent")


def done(*names):
    return until(*(f"/root/{name} completed" for name in names))
