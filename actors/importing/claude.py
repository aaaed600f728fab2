"""Plans an import of Claude Code's set-up: the user's own, or that of one project."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from triode.actors.config.agents_md import imports_in
from triode.actors.config.project import check_in_project
from triode.actors.config.spelling import as_saved
from triode.actors.importing.additions import (
    check_folders,
    place_for_rules,
    plan_copy,
    plan_plugin,
    plan_text,
    plan_values,
)
from triode.actors.importing.steps import ImportJob, LeftOut, PlanEntry, left_out_on_error
from triode.actors.plugins.install import agent_files, role_text
from triode.actors.system.files import located, read_prose, read_text, resolved
from triode.actors.system.trees import files_under
from triode.pipeline.config.keys import Table
from triode.pipeline.config.layers import combine, file_layer, parse_toml
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.importing.claude import Translation, joined_settings
from triode.pipeline.json_text import parse_table
from triode.pipeline.subagents import parse_role

_SETTINGS = ("settings.json", "settings.local.json")
_MAX_STATE_BYTES = 2**26  # Claude Code keeps caches and history beside the servers.


def plan_claude(job: ImportJob, settings: Settings) -> list[PlanEntry]:
    """Everything that an import would do or leave out. Planning writes nothing."""
    if job.project:
        _check_project(job.project, job, settings)
    else:
        check_folders(job, "Claude Code")
    plan = list(left_out_on_error("settings", _plan_settings(job, settings), is_failure=True))
    for name, file in agent_files(job.source / "agents").items():
        plan += left_out_on_error(f"agents/{file.name}", _plan_agent(name, file, job, settings))
    if job.project:  # Its commands, skills and instructions are read where they are.
        return plan
    why = "it is this project's; --project brings it"
    return [*plan, *_plan_home(job), *(LeftOut(name, why) for name in unread_in_project(settings))]


def _check_project(project: Path, job: ImportJob, settings: Settings) -> None:
    if resolved(job.caller.user_home).is_relative_to(resolved(project)):
        raise TriodeError("--project needs a project's folder, not your home folder.")
    if (project / ".codex").is_dir() and not job.target.exists():
        raise TriodeError(f"A new {job.target} would hide .codex from triode. Copy that first.")
    for name in ("config.toml", "rules", "agents"):
        check_in_project(job.target / name, project, settings)


def _plan_settings(job: ImportJob, context: Settings) -> Iterator[PlanEntry]:
    def read(file: Path) -> Table:
        if job.project:
            check_in_project(file, job.project, context)
        return _json(file)

    settings = joined_settings(*(read(job.source / name) for name in _SETTINGS))
    try:
        state = _json(_state_file(job))
    except TriodeError as error:
        if job.project:  # It says which of the project's servers are off.
            raise
        state = {}
        yield LeftOut("MCP servers", str(error), is_failure=True)
    servers = _table(state, "mcpServers")
    if job.project:
        state = _table(_table(state, "projects"), str(job.project))
        servers = _table(read(job.project / ".mcp.json"), "mcpServers") | _table(
            state, "mcpServers"
        )
        off = [*state.get("disabledMcpjsonServers", ()), *state.get("disabledMcpServers", ())]
        settings = joined_settings(settings, {"disabledMcpjsonServers": off})
    folder, own = job.project or job.source, context.config.mcp_servers
    translation = Translation(job.caller.env, job.with_keys, folder, own, bool(job.project))
    for name, server in servers.items():
        translation.add_server(name, server)
    translation.add_settings(settings)
    if job.project and servers:  # The user's own denials hold for the project's servers too.
        users = (_json(job.caller.claude_home / name) for name in _SETTINGS)
        translation.restrict_servers(joined_settings(*users))
    layer = file_layer("Claude Code", translation.values.items(), job.caller.home, job.caller)
    combine([layer])
    yield from plan_values(layer.values, job)
    if rules := translation.rules():
        text = "".join(f"{line}\n" for line in rules)
        file = place_for_rules(
            job.target / "rules/claude.rules",
            lambda file: {*rules} <= {*(read_prose(file) or "").split("\n")},
        )
        if not os.path.lexists(file):
            yield from plan_text("rules", text, file, job, tuple(rules))
    enabled = (id for id, is_on in _table(settings, "enabledPlugins").items() if is_on)
    for id in {id.partition("@")[0]: id for id in enabled}.values():  # Two markets may offer one.
        yield from left_out_on_error(f"plugin {id}", _plan_plugin(id, translation, job))
    yield from (LeftOut("settings", warning) for warning in layer.warnings)
    for each in dict.fromkeys(translation.omissions):
        yield LeftOut(each.name, each.why, each.is_restriction)


def _plan_plugin(id: str, translation: Translation, job: ImportJob) -> Iterator[PlanEntry]:
    name = id.partition("@")[0]
    if job.project:
        raise TriodeError("triode's plugins are for all projects; see `triode plugin add`")
    if translation.restricts_plugin(name):
        raise TriodeError("your permissions restrict its MCP tools, which would then run freely")
    match _table(_json(job.source / "plugins/installed_plugins.json"), "plugins").get(id):
        case [{"installPath": str(path)}, *_] | {"installPath": str(path)} if os.path.isdir(path):
            yield from plan_plugin(Path(path), name, job)
        case _:
            raise TriodeError("Claude Code has no copy of it")


def _plan_agent(name: str, file: Path, job: ImportJob, settings: Settings) -> Iterator[PlanEntry]:
    if job.project:
        check_in_project(file, job.project, settings)
    text = role_text(file, name)
    _, notices = parse_role(file, parse_toml(str(file), text))
    target = job.target / "agents" / f"{name}.toml"
    yield from plan_text("agents", text, target, job, tuple(notices))


def _plan_home(job: ImportJob) -> Iterator[PlanEntry]:
    yield from left_out_on_error("CLAUDE.md", _plan_instructions(job))
    commands = job.source / "commands"
    for file in sorted(file for file in files_under(commands) if file.suffix.lower() == ".md"):
        target = job.target / "prompts" / file.relative_to(commands)
        yield from left_out_on_error(file.name, plan_copy("prompts", file, target, job))
    for folder in sorted(job.source.glob("skills/[!.]*/")):
        target = job.target / "skills" / folder.name
        yield from left_out_on_error(folder.name, plan_copy("skills", folder, target, job))
    for name in ("output-styles", "keybindings.json", "projects"):
        if os.path.exists(job.source / name):
            why = "sessions stay behind" if name == "projects" else "triode has no counterpart"
            yield LeftOut(name, why)


def _plan_instructions(job: ImportJob) -> Iterator[PlanEntry]:
    """The user's CLAUDE.md, followed by the text of its rules and of what it imports."""
    rules = sorted(file for file in files_under(job.source / "rules") if file.suffix == ".md")
    files, texts = [as_saved(job.source / "CLAUDE.md"), *rules], []
    seen = set(map(resolved, files))
    for file in files:  # The list grows as imports are found.
        text = (read_prose(file) or "").replace("\r\n", "\n")
        for name in imports_in(text, anywhere=True):
            if not os.path.isfile(path := located(name, file.parent, job.caller.user_home)):
                continue
            files += [path] * (path not in seen)
            seen.add(path)
            # Alone on its line, it would be imported again, and from triode's home.
            written = re.escape(name.replace(" ", "\\ "))
            text = re.sub(rf"(?m)^@{written}[ \t]*$\n?", "", text)
        texts.append(text.strip())
    if text := "\n\n".join(filter(None, texts)):
        yield from plan_text("instructions", f"{text}\n", job.target / "AGENTS.md", job)


def unread_in_project(settings: Settings) -> list[str]:
    """The project's files for Claude Code that count only once they are imported."""
    if resolved(settings.project) == resolved(settings.caller.user_home):
        return []
    names = (".mcp.json", ".claude/agents", *(f".claude/{name}" for name in _SETTINGS))
    return [name for name in names if os.path.exists(settings.project / name)]


def _state_file(job: ImportJob) -> Path:
    """It is inside Claude Code's home only if that has been moved."""
    home = job.caller.claude_home if job.project else job.source
    return inside if (inside := home / ".claude.json").exists() else home.parent / inside.name


def _json(file: Path) -> Table:
    text = (read_text(file, _MAX_STATE_BYTES) or "").strip()
    return parse_table(text, f"{file} is not valid") if text else {}


def _table(table: Table, name: str) -> dict[str, Any]:
    return inner if isinstance(inner := table.get(name), dict) else {}
