"""Roles and paths, for any input."""

from pathlib import Path
from typing import get_args

from hypothesis import given
from hypothesis import strategies as st

from triode.pipeline.config.choices import SandboxMode
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.subagents import (
    Role,
    child_path,
    child_settings,
    find_path,
    parent_of,
    parse_role,
)

MODES = get_args(SandboxMode)
VALUES = st.recursive(
    st.sampled_from([*MODES, "high", "", 1, True]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("k"), inner),
    max_leaves=3,
)


@given(st.sampled_from(MODES), st.lists(st.sampled_from([None, *MODES]), max_size=5))
def test_no_chain_of_roles_widens_the_sandbox(mode, asked):
    parent = Settings(caller=Caller(cwd=Path("/"), env={}), config=Config(sandbox_mode=mode))
    for wish in asked:
        child = child_settings(parent, None, Role("any", sandbox_mode=wish), "/root/a")
        limit = min(MODES.index(parent.config.sandbox_mode), MODES.index(wish or MODES[-1]))
        assert MODES.index(child.config.sandbox_mode) == limit
        assert child.read_only_reason or not parent.read_only_reason
        parent = child


@given(st.dictionaries(st.sampled_from([*Role.__struct_fields__, "mcp_servers"]), VALUES))
def test_a_roles_file_loads_or_is_named_in_the_error(table):
    try:
        role, notices = parse_role(Path("/agents/docs.toml"), table)
    except TriodeError as error:
        assert "docs.toml" in str(error)
    else:
        assert role.name == table.get("name", "docs")
        kept = {name for name in table if getattr(role, name, object()) == table[name]}
        assert all(any(name in notice for notice in notices) for name in table.keys() - kept)


@given(st.text("aB_-./ \n", max_size=4))
def test_a_name_is_refused_or_leads_back_to_its_child(name):
    try:
        path = child_path("/root/a", name, max_depth=2)
    except TriodeError as error:
        assert "task_name" in str(error)
    else:
        assert parent_of(path) == "/root/a" and "." not in path
        assert find_path(name, "/root/a", {path, f"/root/{name.lower()}"}) == path
