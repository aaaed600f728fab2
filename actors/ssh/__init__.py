"""Runs a thread's commands and edits on another machine, over the user's own ssh.

The cut is at `Tool.run`. The tool pool, hooks, the model and the transcript stay here. A call of
the shell, an edit or a read goes to an *executor* there (`actors/server/executor.py`), which runs
the same tools with a sandbox, jobs and undo of its own, and sends back events and the result.

    machine.py    the session's side: the tools, the turn and undo, all forwarded
    brief.py      which settings go to the other machine
    relay.py      what this machine accepts from the executor, which it does not trust
    launch.py     starts ssh, and says what to do if that fails
    link.py       requests in both directions, with cancellation and a heartbeat
    takeover.py   on the other machine, ends the executor of a connection that was lost
    messages.py   all that the two sides say to each other
"""
