"""Finds the mistakes in a check's script that would let a wrong diff pass."""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.shell_syntax import parse, text_of

if TYPE_CHECKING:
    from tree_sitter import Node

# As in `[ -f .env ] && . ./.env`, which is meant to go on either way.
_CONDITION = re.compile(r"(\[\[?|test|command -v|which|type) ")
_ASSERTION = re.compile(r"(\[\[?|test|grep|cmp|diff|!) ")
_CHANGE_OF_FOLDER = re.compile(r"""\b(?:cd|pushd|make -C) +["']?([^\s"';&|)]+)(?!\S* && git )""")


@lru_cache(maxsize=64)
def refuse_ignored_failure(check: str) -> None:
    """`bash -e` goes on after a failed `! command`, and after `a && b` when `a` fails."""
    if not re.search(r"(?s)(!|&&).*[\n;]", check) or re.search(r"\bset \+e|\$\?", check):
        return
    statements = [node for node in parse(check)[0].named_children if node.type != "comment"]
    for statement in statements[:-1]:
        in_background = statement.next_sibling and statement.next_sibling.type == "&"
        if _can_fail_unseen(statement) and not in_background:
            raise TriodeError(
                f"its check would go on, and could pass, after `{text_of(statement)[:80]}` fails, "
                "since `bash -e` does not stop for `!` or `&&`; end that command with `|| exit 1`"
            )


def refuse_leaving_copy(check: str, checkouts: set[str], user_home: str) -> None:
    for folder in _CHANGE_OF_FOLDER.findall(check):
        path = re.sub(r"^(~|\$HOME|\$\{HOME\})", lambda _: user_home, folder)
        if Path(os.path.normpath(path)) in map(Path, checkouts):
            raise TriodeError(
                f"its check goes to {folder}, so it would test your checkout and not the model's "
                "work; leave that out, since a check starts in the run's copy"
            )


def _can_fail_unseen(statement: "Node") -> bool:
    if statement.type == "redirected_statement":
        statement = statement.children[0]
    if statement.type == "list":
        first, operator, *_, last = statement.children
        is_optional = _CONDITION.match(text_of(first)) and not _ASSERTION.match(text_of(last))
        return operator.type == "&&" and not is_optional
    return text_of(statement).startswith("! ")
