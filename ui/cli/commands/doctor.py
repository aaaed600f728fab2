"""`triode doctor`: what is in force here, and what stands in the way of a run."""

import platform
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from textwrap import indent

import click
import trio

from triode.actors.config.load import load_settings
from triode.actors.config.rules import load_rules
from triode.actors.config.trust import trust_question
from triode.actors.importing.claude import unread_in_project
from triode.actors.providers.keys import chosen_provider, endpoint_for, provider_to_ask
from triode.actors.providers.listing import with_name_split
from triode.actors.providers.local import wants_local
from triode.actors.providers.shared import open_providers
from triode.actors.sandbox import describe_backend
from triode.actors.system.git import users_git
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.models.choice import default_model
from triode.ui.cli.caller import current_caller
from triode.ui.cli.options import config_options, model_options, sandbox_options
from triode.ui.text import printable
from triode.version import __version__


@click.command()
@click.option("--live", is_flag=True, help="Also send the model a few small requests.")
@model_options
@sandbox_options
@config_options
def command(live: bool) -> None:
    """Check settings, trust, rules, the provider and the sandbox.

    The sandbox is tested afresh. No key is shown, and only --live asks the model: a tool call, a
    second step that should hit the cache, a patch and an image. Exits with 1 if a run would fail.
    """
    click.echo(f"triode {__version__}, Python {platform.python_version()}, {platform.platform()}")
    settings = load_settings(current_caller())
    sections = {
        "Settings": _sources,
        "Trust": _trust,
        "Rules": _rules,
        "Model": _model,
        "Sandbox": _sandbox,
        "Git": _git,
    }
    healthy = [_report(title, lines, settings) for title, lines in sections.items()]
    if live:
        healthy.append(_report_live(settings))
    if not all(healthy):
        raise SystemExit(1)


def _report(title: str, lines: Callable[[Settings], Iterator[str]], settings: Settings) -> bool:
    click.echo(f"\n{title}")
    try:
        for line in lines(settings):
            click.echo(indent(printable(line), "  "))
    except Exception as error:
        click.echo(indent(printable(f"problem: {explained(error)}"), "  "))
        return False
    return True


def _report_live(settings: Settings) -> bool:
    from triode.ui.cli.live_check import Finding, check_live

    verdicts = set()

    def show(finding: Finding) -> None:
        verdicts.add(finding.verdict)
        detail = printable(finding.detail).replace("\n", "\n    ")
        click.echo(f"  {finding.verdict}: {finding.subject}: {detail}")

    click.echo("\nLive")
    try:
        trio.run(check_live, settings, show)
    except Exception as error:
        show(Finding("request", "problem", str(explained(error))))
    return "problem" not in verdicts


def _sources(settings: Settings) -> Iterator[str]:
    """Keys without their values, which may be secret."""
    yield f"home: {settings.caller.home}"
    keys = defaultdict[str, dict[str, None]](dict)
    for key, source in settings.origins.items():
        keys[source]["projects" if key.startswith("projects.") else key] = None
    for source in reversed(settings.sources):
        yield f"{source}: {', '.join(keys[source]) or 'all overridden'}"
    if unread := unread_in_project(settings):
        yield f"read only by `triode import claude --project`: {', '.join(unread)}"
    if settings.passed_over:
        yield f"Codex's own, with no effect here: {', '.join(settings.passed_over)}"
    yield from (f"warning: {warning}" for warning in settings.warnings)


def _trust(settings: Settings) -> Iterator[str]:
    state = "not decided; `triode trust` decides" if settings.trust == "unknown" else settings.trust
    yield f"{settings.trust_folder}: {state}"
    question = trust_question(settings)
    for grant in question.grants if question else ():
        yield f"waiting for approval in {grant.file}:"
        yield from (f"  {line}" for line in grant.lines)


def _rules(settings: Settings) -> Iterator[str]:
    rules = load_rules(settings)
    counts = Counter[str](rule.decision for rule in rules.prefixes)
    counts["for hosts"] = len(rules.allowed_hosts + rules.denied_hosts)
    yield ", ".join(f"{count} {kind}" for kind, count in counts.items() if count) or "none"
    yield from (f"warning: {warning}" for warning in rules.warnings)


async def _with_provider(settings: Settings) -> Settings:
    async with open_providers() as providers:
        return await with_name_split(providers, settings)


def _model(settings: Settings) -> Iterator[str]:
    settings = trio.run(_with_provider, settings)
    config, caller = settings.config, settings.caller
    if wants_local(config):
        yield "local; the engine and model are chosen when a run starts"
        return
    provider_id = chosen_provider(settings)
    endpoint = endpoint_for(provider_id, provider_to_ask(provider_id, settings), caller)
    yield f"model: {config.model or default_model(provider_id) or 'the one the server lists'}"
    yield f"provider: {provider_id} at {endpoint.origin} ({endpoint.wire})"
    yield f"credentials: {endpoint.key_source or 'none'}"


def _git(settings: Settings) -> Iterator[str]:
    try:
        version = trio.run(users_git(settings, settings.caller.cwd), "--version").decode().strip()
    except TriodeError as error:
        yield f"warning: {error}"
        return
    yield version
    if [*map(int, re.findall(r"\d+", version))] < [2, 32]:
        yield "warning: sub-agents' worktrees and batches need git 2.32 or later"


def _sandbox(settings: Settings) -> Iterator[str]:
    config = settings.config
    yield f"mode: {config.sandbox_mode}; approval policy: {config.approval_policy}"
    if not settings.requirements.may_leave_sandbox:
        yield "the administrator does not let commands leave it"
    if config.sandbox_mode != "danger-full-access":
        yield f"back end: {trio.run(describe_backend, settings)}"
