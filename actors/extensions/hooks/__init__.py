"""Hooks: the user's own commands, run at twelve points of a session, and `notify`.

extension   when each event happens, and what its verdict does
dispatch    runs the hooks of one event side by side, and combines their verdicts
loaded      which hooks are loaded, and which of them may run
runner      decides whether a hook runs in the sandbox or outside it
access      what a hook may read and write in either place
launch      starts the process, and collects its output
"""
