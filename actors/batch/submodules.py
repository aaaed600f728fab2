"""Lists the submodules that a checkout's commit has."""

import os
import re
from collections import defaultdict

from msgspec import Struct

from triode.actors.system.git import Git


class Submodule(Struct, frozen=True):
    name: str
    path: str
    commit: str
    url: str

    def url_from(self, parent: str) -> str:
        """A relative URL starts from that of the repository that has the submodule."""
        base, rest, separator = parent.rstrip("/"), self.url, "/"
        if not rest.startswith(("./", "../")):
            return rest
        while step := re.match(r"(\.\.?)/", rest):
            rest = rest[step.end() :]
            if step[1] == ".." and (last := re.search(r"([/:])[^/:]*$", base)):
                base, separator = base[: last.start()], last[1]
        return f"{base}{separator}{rest}"


async def submodules_of(git: Git) -> list[Submodule]:
    """Without those that `.gitmodules` leaves out or says not to update, as git does."""
    sections: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for entry in await git.paths("config", "--file=.gitmodules", "--list"):
        key, _, value = os.fsdecode(entry).partition("\n")
        name, _, field = key.removeprefix("submodule.").rpartition(".")
        sections[name][field] = value
    links = (
        entry for entry in await git.paths("ls-files", "--stage") if entry.startswith(b"160000")
    )
    commits = {os.fsdecode(link.partition(b"\t")[2]): link.split()[1].decode() for link in links}
    return [
        Submodule(name, fields["path"], commits[fields["path"]], fields.get("url", ""))
        for name, fields in sections.items()
        if fields.get("path") in commits and fields.get("update") != "none"
        if ".." not in name.split("/")
    ]
