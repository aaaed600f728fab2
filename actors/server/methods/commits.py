"""The request that commits the files which a user has reviewed."""

from contextlib import suppress

import trio

from triode.actors.config.secrets import Secrets
from triode.actors.server.connection import Connection, Handlers
from triode.actors.system.git import Git, GitError, git_as_the_user, joined, users_git
from triode.actors.undo.working_tree import open_working_tree, paths_of
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.diffs import CommitCreate, Committed


async def commit(connection: Connection, request: CommitCreate) -> Committed:
    """If git or a hook refuses, the index is as it was, with whatever the user had staged."""
    settings = connection.settings(request.cwd)
    if not settings.requirements.may_leave_sandbox:
        raise TriodeError(
            "A commit runs hooks outside the sandbox, which your administrator forbids."
        )
    if not request.message.strip() or "\0" in request.message:
        raise TriodeError("A commit needs a message, with no NUL character in it.")
    if not request.files:
        raise TriodeError("Choose at least one file to commit.")
    async with open_working_tree(settings) as tree:
        if tree is None:
            raise TriodeError("This folder is in no git repository.")
        paths = [path.encode() for path in paths_of(tree.as_shown(request.files))]
    plain = users_git(settings, tree.root)
    new = {*await plain.paths("ls-files", "--others", "--exclude-standard")} & {*paths}
    try:
        # `--only` takes only files that the index knows, and changes it only if it succeeds.
        await _with_paths(plain, list(new), "add", "--intent-to-add")
        own = git_as_the_user(settings, tree.root)
        await _with_paths(own, paths, "commit", "--quiet", "--only", f"--message={request.message}")
    except BaseException as error:
        with trio.CancelScope(shield=True), suppress(TriodeError):
            await plain.forget(list(new))
        if not isinstance(error, GitError):
            raise
        secrets = Secrets(settings.caller.home)
        secrets.configure(settings)
        await secrets.prepare()
        raise TriodeError(secrets.redactor.redact(str(error))) from None
    return Committed(await plain.commit_of(tree.root, "HEAD"))


async def _with_paths(git: Git, paths: list[bytes], *arguments: str) -> None:
    if paths:
        literal = joined(b":(literal)" + path for path in paths)
        await git(*arguments, "--pathspec-from-file=-", "--pathspec-file-nul", stdin=literal)


HANDLERS: Handlers = {CommitCreate: commit}
