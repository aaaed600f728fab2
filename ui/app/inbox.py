"""The inbox: the approvals and questions of all threads, and the threads that have ended unseen."""

from markupsafe import Markup

from triode.pipeline.protocol.items import FileChange
from triode.ui.app.questions import ApprovalCard, Card
from triode.ui.app.tab import Page, Tab, macros
from triode.ui.app.thread import AppThread
from triode.ui.html.code import code_html
from triode.ui.html.items import Place, item_html


class InboxPage(Page):
    title = "Inbox"

    def render(self) -> Markup:
        listing = self.app.listing
        waiting = [(thread, cards_html(self.tab, thread)) for thread in self.app.waiting]
        ended = [thread for thread in listing.threads.values() if thread.id in listing.unread]
        working = [each for each in listing.threads.values() if listing.mark(each.id) == "working"]
        return Markup(macros("inbox").inbox(self.tab, self, waiting, ended, working))

    async def mark_read(self) -> None:
        self.app.listing.unread.clear()
        self.app.changed()


def cards_html(tab: Tab, thread: AppThread) -> Markup:
    return Markup().join(_card_html(tab, thread, card) for card in thread.cards.values())


def _card_html(tab: Tab, thread: AppThread, card: Card) -> Markup:
    if not isinstance(card, ApprovalCard):
        return Markup(getattr(macros("inbox"), card.macro)(tab, thread, card))
    subject, setting, typed = Markup(), "", ""
    if command := card.command(thread.chat.files_cwd):
        script, setting, typed = command
        subject = code_html(script, "bash")
    elif isinstance(patch := thread.chat.transcript.live.get(card.request.item_id), FileChange):
        subject = item_html(patch, Place(thread.chat.files_cwd))
    return Markup(macros("inbox").approval(tab, thread, card, subject, setting, typed))
