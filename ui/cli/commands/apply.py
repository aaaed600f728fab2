"""`triode apply`: a batch's passing diffs as commits on branches."""

import sys
from pathlib import Path
from typing import Any

import click
import trio

from triode.actors.config.load import find_project
from triode.ui.cli.batch_apply import Application, apply_batch
from triode.ui.cli.caller import current_caller


@click.command()
@click.argument(
    "folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option("--branch", required=True, metavar="NAME", help="With {id}, each task has its own.")
@click.option("--message", metavar="TEXT", help="By default, the first line of the prompt.")
@click.option("--variant", metavar="NAME", help="Take only this variant's runs.")
@click.option("--only", multiple=True, metavar="ID,...", help="Take these tasks; * is a wildcard.")
@click.option("--unchecked", is_flag=True, help="Also take completed tasks that have no check.")
@click.option("--dry-run", is_flag=True, help="Say what would be committed, and make no branch.")
@click.option("--push", is_flag=True, help="Push each branch.")
@click.option("--pr", is_flag=True, help="Push each branch, and open its pull request with gh.")
@click.option("--draft", is_flag=True, help="Open the pull requests as drafts.")
@click.option("--remote", default="origin", metavar="NAME", help="Where to push (origin).")
@click.option("--base", metavar="BRANCH", help="What the pull requests are to be merged into.")
def command(**given: Any) -> None:
    """Commit a batch's passing diffs on branches.

    DIR is the --out of a batch. No checkout's files, index or current branch change. --branch,
    --message and --base can hold {id}, {repo} and the task file's other {columns}. Run it again to
    do what is left. Exit codes: 0 all is done; 1 something could not be; 2 usage.
    """
    if (given["draft"] or given["base"]) and not given["pr"]:
        raise click.UsageError("--draft and --base are about pull requests, so they need --pr.")
    sys.exit(trio.run(apply_batch, find_project(current_caller()), Application(**given)))
