"""The supervisor: a small process that starts, confines and kills commands and their children.

This package runs in processes of its own, so it imports only the standard library and itself.
triode's end of it is actors/sandbox/supervisor.py.

    triode --- control socket --> host, one for all sessions                      host.py
       |                           `- supervisor, forked and then confined        confine.py
       `------ its own socket ------> |- one thread runs one command at a time    commands.py
                                      `- one thread makes the command's writes    listener.py

The host exists because forking a small process is far cheaper than starting Python. A supervisor
enters the sandbox once and stays there, so the next command costs only a `posix_spawn`. Commands
that run side by side each take a supervisor.

On Linux, a seccomp filter pauses a command at each system call that would change a file, and at the
socket calls that the kernel's own rules cannot restrict. The listener thread checks the call and
then makes it in the command's place (files.py, sockets.py). That is how a path that does not exist
yet can be protected, and how each write is first logged for undo (tracker.py, journal.py).
"""
