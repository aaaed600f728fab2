"""Commits a batch's diffs on branches.

Each commit is made in an index of its own, and only the branch's ref is written. So a checkout's
files, index, stash and HEAD are never touched.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from triode.actors.system.files import private_folder
from triode.actors.system.git import IDENTITY, Git, GitError, users_git
from triode.actors.system.trees import scratch_folder
from triode.pipeline.batch.commits import Commit, digests_in, split_by_submodule
from triode.pipeline.batch.summary import repository_name
from triode.pipeline.batch.tasks import folder_name
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import is_absolute

_SUBMODULE = b"160000"
# The user's settings must not change what is applied, nor leave files in the repository.
_EXACTLY = ("--whitespace=nowarn", "--no-ignore-whitespace")
_PLAIN_INDEX = ("core.splitIndex=false", "core.sparseCheckout=false", "index.sparse=false")


async def open_repository(settings: Settings, location: str) -> Git:
    """Git for a path or a URL. A URL has a bare clone in triode's home, where its branches stay."""
    git = users_git(settings, Path("/"))
    if is_absolute(location):
        if not os.path.isdir(location):
            raise TriodeError(f"there is no folder {location} here")
        return _confined(git, Path(location))
    key = hashlib.sha256(location.encode()).hexdigest()[:8]
    name = f"{folder_name(repository_name(location))[:60]}-{key}.git"
    git = _confined(git, private_folder(settings.caller.home / "clones" / name))
    git = git.with_env(GIT_DIR=git.folder)
    await git("init", "--quiet", "--bare", "--template=")
    await git("config", "remote.origin.url", location)
    await git("config", "remote.origin.fetch", "+refs/heads/*:refs/remotes/origin/*")
    await git.online()("fetch", "--quiet", "--prune", "--tags", "--force", "origin")
    return git


async def check_branch_name(settings: Settings, name: str) -> None:
    if not name.startswith("-") and name != "HEAD" and name.isprintable():
        with suppress(GitError):
            await users_git(settings, Path("/"))("check-ref-format", f"refs/heads/{name}")
            return
    raise TriodeError(f"{name!r} cannot name a branch")


async def answer_of(git: Git, *arguments: str) -> str | None:
    """For a question to which git says no by failing."""
    try:
        return (await git(*arguments)).decode(errors="replace").strip()
    except GitError:
        return None


async def is_ancestor(git: Git, older: str, newer: str) -> bool:
    return await answer_of(git, "merge-base", "--is-ancestor", older, newer) is not None


class Branch:
    """A branch that starts at a run's commit. Nothing refers to its new commits until `save`."""

    def __init__(self, git: Git, name: str, base: str, prefix: str = "") -> None:
        self.git = git
        self.name = name
        self.base = self.tip = base
        self.has_grown = False
        self._prefix = prefix  # A submodule's path and a slash, from the outermost repository.
        self._saved = ""
        self._digests: dict[str, str] = {}
        self._links: dict[str, str] = {}  # The commit of each submodule, by its path in a patch.
        self._submodules: dict[str, Branch] = {}

    @property
    def ref(self) -> str:
        return f"refs/heads/{self.name}"

    async def load(self) -> "Branch":
        """Goes on from the branch if an earlier command made it, and refuses any other."""
        if not (self.base.isalnum() and await self._commit_of(self.base)):
            raise TriodeError(f"{self.git.folder} has no commit {self.base}")
        self._saved = await self._commit_of(self.ref) or ""
        if tip := self._saved or await self._commit_of(f"refs/remotes/origin/{self.name}"):
            log = await self.git("rev-list", "--format=%B", f"{self.base}..{tip}", "--")
            self.tip, self._digests = tip, digests_in(log.decode(errors="replace"), self.name)
            if not (self._digests and await is_ancestor(self.git, self.base, tip)):
                where = self.git.folder if self._saved else "origin"
                raise TriodeError(f"{where} has another branch {self.name}; give another --branch")
        for entry in await self.git.paths("ls-tree", "-r", self.base):
            if entry.startswith(_SUBMODULE):
                facts, _, path = os.fsdecode(entry).partition("\t")
                self._links[self._prefix + path] = facts.split()[2]
        return self

    async def add(self, commit: Commit) -> bool:
        """Returns False if the branch has that diff already. If it fails, nothing has changed."""
        tips = await self._committed(commit, commit.patch)
        for branch, tip in tips.items():
            branch.tip, branch.has_grown = tip, True
            branch._digests[commit.task_id] = commit.digest
        return self in tips

    async def first_subject(self) -> str:
        commits = f"{self.base}..{self.tip}"
        log = await self.git("rev-list", "--reverse", "--format=%s", commits, "--")
        return log.decode(errors="replace").split("\n")[1]

    def with_submodules(self) -> Iterator["Branch"]:
        """Those that have commits. A submodule comes first, since its parent refers to it."""
        for submodule in self._submodules.values():
            yield from submodule.with_submodules()
        if self._digests:
            yield self

    async def save(self) -> None:
        if self.tip != self._saved:
            await self.git("update-ref", "-m", "triode apply", self.ref, self.tip, self._saved)
            self._saved = self.tip

    async def _committed(self, commit: Commit, patch: bytes) -> "dict[Branch, str]":
        """The new tip of this branch, and of the same branch in each submodule that changes."""
        parts = split_by_submodule(patch, self._links)
        own = parts.pop("", b"")
        changed = {path: await self._submodule(path) for path in parts}
        if (digest := self._digests.get(commit.task_id)) == commit.digest:
            return {}
        if digest:
            raise TriodeError(f"{self.name} has another diff of this task; give another --branch")
        checkouts = os.fsdecode(await self.git("worktree", "list", "--porcelain"))
        if f"branch {self.ref}" in checkouts.split("\n"):
            raise TriodeError(f"{self.name} is checked out, so it is left alone; switch from it")
        tips: dict[Branch, str] = {}
        links = {}
        for path, submodule in changed.items():
            tips |= await submodule._committed(commit, parts[path])
            links[path.removeprefix(self._prefix)] = tips.get(submodule, submodule.tip)
        return tips | {self: await self._commit(await self._tree(own, links), commit)}

    async def _tree(self, patch: bytes, links: dict[str, str]) -> str:
        with scratch_folder("triode-apply-") as scratch:
            git = self.git.with_env(GIT_INDEX_FILE=scratch / "index")
            for setting in _PLAIN_INDEX:
                git = git.configured(setting)
            await git("read-tree", "--no-recurse-submodules", self.tip)
            if patch:
                depth = f"-p{1 + self._prefix.count('/')}"
                try:
                    await git("apply", "--cached", depth, *_EXACTLY, stdin=patch)
                except GitError as error:
                    raise TriodeError(self._conflict(str(error).rpartition("error: ")[2])) from None
            for path, tip in links.items():
                await git("update-index", "--cacheinfo", f"{_SUBMODULE.decode()},{tip},{path}")
            return await git.write_tree()

    def _conflict(self, said: str) -> str:
        if self.tip == self.base:
            return f"its diff does not apply ({said}); its setup may have written those lines"
        return (
            f"its diff conflicts with an earlier one on {self.name} ({said}); "
            "put {id} in --branch to give each task its own"
        )

    async def _commit(self, tree: str, commit: Commit) -> str:
        """It is the user's commit, signed if theirs are."""
        has_identity = await answer_of(self.git, "var", "GIT_COMMITTER_IDENT")
        signs = await answer_of(self.git, "config", "--bool", "commit.gpgSign") == "true"
        git = self.git if has_identity else replace(self.git, options=self.git.options + IDENTITY)
        message = commit.message_on(self.name).encode()
        made = await git("commit-tree", *["-S"] * signs, "-p", self.tip, tree, stdin=message)
        return made.decode().strip()

    async def _submodule(self, path: str) -> "Branch":
        if path not in self._submodules:
            folder = self.git.folder / path.removeprefix(self._prefix)
            if not os.path.lexists(folder / ".git"):
                raise TriodeError(
                    f"its diff changes the submodule {path}, which needs a checkout that has it"
                )
            branch = Branch(_confined(self.git, folder), self.name, self._links[path], f"{path}/")
            self._submodules[path] = await branch.load()
        return self._submodules[path]

    async def _commit_of(self, revision: str) -> str | None:
        return await answer_of(self.git, "rev-parse", "--verify", f"{revision}^{{commit}}")


def _confined(git: Git, folder: Path) -> Git:
    """If the folder is no repository, git must not take one above it."""
    return replace(git, folder=folder).with_env(GIT_CEILING_DIRECTORIES=folder.parent)
