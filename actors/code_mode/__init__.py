"""Code mode: the model writes a script, and the script calls the tools.

tools.py     `exec` and `wait`, and the cells and engines of a turn
cell.py      one run of a script; its calls go to a tool pool of its own
engine.py    the process that runs scripts, inside the sandbox
prelude.js   the functions that a script can use
"""
