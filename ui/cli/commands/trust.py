"""`triode trust`: the user's explicit yes, or no, to a folder."""

from pathlib import Path

import click

from triode.actors.config.load import find_project, load_settings
from triode.actors.config.trust import project_grants, project_in, save_trust
from triode.actors.config.unsandboxed import find_by_id, revoke_unsandboxed, save_unsandboxed
from triode.pipeline.config.settings import Caller
from triode.pipeline.text import spelled_line
from triode.ui.cli.caller import current_caller
from triode.ui.cli.options import config_options
from triode.ui.cli.printing import echo


@click.command()
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False))
@click.option("--revoke", is_flag=True, help="Mark the folder as untrusted, or undo --hook.")
@click.option("--hook", metavar="ID", help="Let a hook that the sandbox blocked run outside it.")
@config_options
def command(folder: str | None, revoke: bool, hook: str | None) -> None:
    """Trust a folder (by default, this project).

    Its settings and rules are then loaded, and commands may write in it.
    """
    caller = current_caller()
    if hook is not None:
        if folder:
            raise click.UsageError("--hook takes no folder.")
        if revoke:
            description = revoke_unsandboxed(hook, load_settings(caller))
            echo(spelled_line(f"Revoked the approval to run outside the sandbox: {description}"))
        else:
            _allow_unsandboxed(hook, caller)
        return
    chosen = Path(folder).resolve() if folder else find_project(caller).trust_folder or caller.cwd
    grants = () if revoke else project_grants(project_in(caller, chosen))
    save_trust(caller, chosen, not revoke, grants)
    lines = [f"{chosen} is {'untrusted' if revoke else 'trusted'}."]
    for grant in grants:
        lines += [f"Approved in {grant.file}:", *(f"  {line}" for line in grant.lines)]
    echo("\n".join(map(spelled_line, lines)))


def _allow_unsandboxed(content_id: str, caller: Caller) -> None:
    hook, content = find_by_id(content_id, load_settings(caller))
    save_unsandboxed(caller, hook, content)
    echo(f"The {hook} now runs outside the sandbox, and away from the workspace.")
    for script in content.scripts:
        echo(f"That holds until {script.file} changes.")
    echo(f"To undo this: `triode trust --hook {content.id} --revoke`")
