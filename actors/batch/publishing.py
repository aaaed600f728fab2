"""Pushes a batch's branches, and opens their pull requests with `gh`. Nothing is ever forced."""

import os
import re
from collections.abc import AsyncIterator
from typing import NamedTuple

import trio

from triode.actors.batch.branches import Branch, answer_of, is_ancestor
from triode.actors.system.programs import find_programs
from triode.actors.system.spawn import run_tied
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError

_GH_SECONDS = 120


class PullRequest(NamedTuple):
    title: str
    body: str
    base: str | None  # By default, the branch that the run's commit is on.
    is_draft: bool


class Publisher:
    """Publishes to the remote of one name, in any number of repositories."""

    def __init__(self, settings: Settings, remote: str, opens_requests: bool) -> None:
        self._remote = remote
        self._gh = next(find_programs(settings, "gh")) if opens_requests else None
        if opens_requests and not self._gh:
            raise TriodeError("--pr needs GitHub's gh, which is not on PATH")
        # GitHub limits the rate of those who make pull requests at the same time.
        self._one_at_a_time = trio.Lock()

    async def publish(self, branch: Branch, request: PullRequest) -> AsyncIterator[str]:
        """Yields what it has done. Whatever an earlier command did is not done again."""
        git, remote = branch.git, self._remote
        if remote not in os.fsdecode(await git("remote")).split():
            raise TriodeError(f"there is no remote {remote} to push {branch.name} to")
        default, heads = await self._heads(branch)
        # Git removes this setting with the branch.
        key = f"branch.{branch.name}.triodePullRequest"
        address = await answer_of(git, "config", "--local", key)
        if address and branch.name not in heads:
            gone = f"{branch.name} has been deleted from {remote} since {address} was opened"
            if branch.has_grown:
                raise TriodeError(f"{gone}; give the new commits another --branch")
            yield gone
            return
        holders = await self._holders(branch, default, heads)
        if heads and not holders and branch.name not in heads:
            raise TriodeError(
                f"{branch.name} starts from commits that {remote} does not have; push those first"
            )
        base = request.base or (holders[0] if len(holders) == 1 else None)
        if self._gh and not (address or base):
            raise TriodeError(f"no one branch of {remote} holds {branch.base[:10]}; give --base")
        is_pushed = await self._push(branch, heads.get(branch.name))
        yield f"{'pushed' if is_pushed else 'already pushed'} {branch.name} to {remote}"
        if self._gh and address:
            yield f"has the pull request {address}"
        elif self._gh:
            address = await self._open(self._gh, branch, request._replace(base=base))
            await git("config", "--local", key, address)
            yield f"opened {address}"

    async def _heads(self, branch: Branch) -> tuple[str, dict[str, str]]:
        """The remote's default branch, and the commit of each of its branches.

        The commits of the two that matter are fetched, and no ref is changed.
        """
        git = branch.git.online()
        said = os.fsdecode(await git("ls-remote", "--symref", self._remote, "HEAD", "refs/heads/*"))
        heads = {name: tip for tip, name in re.findall(r"(?m)^(\w+)\trefs/heads/(.*)", said)}
        default = "".join(re.findall(r"(?m)^ref: refs/heads/(.*)\tHEAD$", said))
        names = (name for name in (default, branch.name) if name in heads)
        if new := [f"refs/heads/{n}" for n in names if heads[n] not in (branch.base, branch.tip)]:
            only_objects = ("--no-tags", "--no-write-fetch-head", "--refmap=")
            await git("fetch", "--quiet", *only_objects, self._remote, *new)
        return default, heads

    async def _holders(self, branch: Branch, default: str, heads: dict[str, str]) -> list[str]:
        """The remote's branches that the run's commit is on; the default alone, if it is one."""
        if default in heads and await is_ancestor(branch.git, branch.base, heads[default]):
            return [default]
        tracking = ("--format=%(refname:lstrip=3)", f"refs/remotes/{self._remote}/")
        known = await branch.git("for-each-ref", "--contains", branch.base, *tracking)
        at_it = {name for name, tip in heads.items() if tip == branch.base}
        return sorted((at_it or {*os.fsdecode(known).split()} & heads.keys()) - {branch.name})

    async def _push(self, branch: Branch, theirs: str | None) -> bool:
        git = branch.git
        if theirs and await is_ancestor(git, branch.tip, theirs):
            return False
        own = (await git("rev-list", f"{branch.base}..{branch.tip}", "--")).decode().split()
        # Git would also move a branch that is merely behind, such as the remote's main one.
        if theirs and theirs not in own:
            raise TriodeError(
                f"{branch.name} on {self._remote} has other commits, and is left alone"
            )
        options = ("--quiet", "--set-upstream", "--no-follow-tags", "--recurse-submodules=no")
        await git.online()("push", *options, self._remote, f"{branch.ref}:{branch.ref}")
        return True

    async def _open(self, gh: str, branch: Branch, request: PullRequest) -> str:
        git = branch.git
        env = git.env | {"GH_PROMPT_DISABLED": "1"}
        env.pop("GH_REPO", None)
        if len((await git("remote")).split()) > 1:  # Otherwise gh would prefer `upstream`.
            url = os.fsdecode(await git("remote", "get-url", "--push", self._remote)).strip()
            env["GH_REPO"] = re.sub(r"(?<=://)[^/]*@", "", url)
        argv = [gh, "pr", "create", "--head", branch.name, "--base", request.base]
        argv += ["--title", request.title, "--body-file", "-", *["--draft"] * request.is_draft]
        async with self._one_at_a_time:
            done = await run_tied(
                argv,
                _GH_SECONDS,
                stdin=request.body.encode(),
                capture_stdout=True,
                capture_stderr=True,
                cwd=git.folder,
                env=env,
            )
        said = (done.stderr if done.returncode else done.stdout).decode(errors="replace").strip()
        # In both cases gh ends with the pull request's address.
        if done.returncode and "already exists" not in said:
            raise TriodeError(f"gh did not open a pull request: {said[-500:]}")
        return said.rpartition("\n")[2]
