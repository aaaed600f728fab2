"""Copies of a project in which a thread, a sub-agent or a batch's run works apart from the user.

snapshots   what has changed in a copy, seen through a repository that no command can write
copying     the project's files and environments, with their paths aimed at the copy
lending     the objects that snapshots borrow from the project's repository
worktree    one copy of a project as it is on disk, for a thread or a sub-agent
named       the user's own worktrees: their names, their branches and their removal
use         the lock that a thread holds on the worktree that it is in
merge       bringing a worktree's changes into the project

    worktrees/PROJECT/NAME/     a thread's
    worktrees/THREAD/AGENT/     a sub-agent's
"""
