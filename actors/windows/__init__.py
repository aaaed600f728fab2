"""What triode needs from Windows. Nothing here is imported on another system.

console.py     the standard streams
files.py       opening a name in an open folder without following a link, and locks
pipes.py       named pipes under trio: to a child, and as the daemon's socket
security.py    restricted tokens, ACLs and labels, for the sandbox
launcher.py    the program that starts a command with such a token
processes.py   starting a program in a job object, which ends its whole process tree
"""
