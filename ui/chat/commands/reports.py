"""Commands that report on the thread, and on its background jobs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.requests import (
    JobsClean,
    JobsList,
    JobTerminate,
    ThreadContextRead,
    UsageRead,
    UsageRow,
)
from triode.pipeline.text import spelled_out
from triode.ui import humanize
from triode.ui.chat.frontend import View
from triode.ui.chat.notes import ACCENT, BOLD, FAINT, PLAIN, Choice, Note, Row, notice
from triode.ui.chat.state import AnyChat
from triode.ui.text import printable_output
from triode.ui.wording import UsageSum, model_name, permissions, totals, workplace

BAR_CELLS = 12
_NO_JOBS = notice("No background job is running.")


@dataclass(frozen=True)
class ReportCommands:
    """/status, /usage, /context, /ps and /stop."""

    client: Client
    chat: AnyChat
    view: View
    user_home: Path

    async def status(self, _: str) -> None:
        chat, settings = self.chat, self.chat.current_settings
        sources = [
            humanize.short_path(path, chat.files_cwd) for path in settings.instruction_sources
        ]
        used, window = chat.usage.context_tokens if chat.usage else 0, settings.model_context_window
        lines = {
            "Thread": " · ".join(filter(None, [chat.name, chat.thread_id])),
            "Model": f"{model_name(settings)} · {settings.model_provider}",
            "Folder": workplace(settings, humanize.short_path(settings.cwd, self.user_home, "~")),
            "Permissions": f"{permissions(settings)} · approval {settings.approval_policy}",
            "Instructions": ", ".join(sources) or "none (/init writes some)",
            "Context": f"{used:,} of {window:,} tokens ({humanize.percent(used, window)})",
            "Tokens": totals(chat.usage) if chat.usage else "none yet",
        }
        records = [[[(FAINT, name)], [(PLAIN, text)]] for name, text in lines.items()]
        self.view.show(Note([(BOLD, "Status")], records=records))

    async def usage(self, _: str) -> None:
        report = await self.client.call(UsageRead(days=7))
        own = [row for row in report.rows if row.thread_id == self.chat.thread_id]
        by_day = groupby(sorted(report.rows, key=lambda row: row.day), lambda row: row.day)
        records = [[[(FAINT, name)] for name in ("", "requests", "in", "cached", "out", "cost")]]
        records += [_usage_record(day, list(rows)) for day, rows in by_day]
        records.append(_usage_record("this thread", own))
        aligns = ["left", *["right"] * 5]
        self.view.show(
            Note([(BOLD, "Usage"), (FAINT, "  the last 7 days")], records=records, aligns=aligns)
        )
        if caveat := UsageSum(report.rows).caveat:
            self.view.show(notice(caveat))

    async def context(self, _: str) -> None:
        shares = (await self.client.call(ThreadContextRead(self.chat.thread_id))).data
        used = sum(share.tokens for share in shares)
        window = self.chat.current_settings.model_context_window
        records = [
            [
                [(PLAIN, share.name)],
                [(PLAIN, humanize.tokens(share.tokens))],
                [(ACCENT, "━" * round(BAR_CELLS * share.tokens / max(used, 1)))],
            ]
            for share in shares
        ]
        fill = f"  about {humanize.tokens(used)} of {humanize.tokens(window)} tokens"
        self.view.show(
            Note([(BOLD, "Context"), (FAINT, fill)], records=records, aligns=["", "right", ""])
        )

    async def jobs(self, _: str) -> None:
        running = (await self.client.call(JobsList(self.chat.thread_id))).data
        for job in running:
            title = [(BOLD, f"Job {job.process_id}"), (PLAIN, f"  {spelled_out(job.command)}")]
            tail = printable_output(job.tail).rstrip().splitlines()
            records = [[[(ACCENT, url)]] for url in job.urls]
            records += [[[(FAINT, line)]] for line in tail[-3:]]
            self.view.show(Note(title, (ACCENT, "○ "), records))
        if not running:
            self.view.show(_NO_JOBS)

    async def stop(self, argument: str) -> None:
        thread_id = self.chat.thread_id
        running = (await self.client.call(JobsList(thread_id))).data
        choices = [
            Choice(spelled_out(j.command), j.process_id, f"job {j.process_id}") for j in running
        ]
        if not choices:
            self.view.show(_NO_JOBS)
            return
        which = argument or await self.view.dialogs.choose(
            "Stop which job?", [*choices, Choice("All", "all")]
        )
        if which == "all":
            await self.client.call(JobsClean(thread_id))
            self.view.show(notice(f"Stopped {humanize.count(len(running), 'job')}."))
        elif which:
            if not (await self.client.call(JobTerminate(thread_id, which))).terminated:
                raise TriodeError(f"No job {which} is running. /ps lists the jobs.")
            self.view.show(notice(f"Stopped job {which}."))


def _usage_record(name: str, rows: Sequence[UsageRow]) -> list[Row]:
    used = UsageSum(rows)
    figures = (
        str(used.requests),
        used.qualified(humanize.tokens(used.input)),
        humanize.percent(used.cached, used.input),
        used.qualified(humanize.tokens(used.output)),
        "-" if used.cost is None else used.qualified(humanize.dollars(used.cost)),
    )
    return [[(PLAIN, text)] for text in (name, *figures)]
