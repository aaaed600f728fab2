"""`web_fetch` and `web_search`, which let any model read the web. Neither is listed by default.

A page is fetched by triode itself, under the policy that the sandbox's proxy applies to commands.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Meta, Struct

from triode.actors.extensions.base import Extension, PromptContribution
from triode.actors.tools.tool import Call, Tool, ToolOutput, run_shown
from triode.pipeline.prompt.context import tools_bytes
from triode.pipeline.protocol.items import WebSearch
from triode.pipeline.redaction import refuse_placeholders
from triode.pipeline.sampling import ToolSpec
from triode.pipeline.turn_config import TurnConfig

_FETCH = "Read a web page or a text file on the internet, by its URL, as Markdown."
_SEARCH = "Search the web. Read a result with web_fetch {url}."
_KEPT_PAGES = 4


class WebFetch(Struct, frozen=True):
    url: str
    page: Annotated[int, Meta(gt=0, description="Of a long text. From 1.")] = 1


class Search(Struct, frozen=True):
    query: str


class Web(Extension):
    def __init__(self) -> None:
        self._fetches = self._searches = False
        self._texts: dict[str, str] = {}  # By URL, so that the pages of one text fit together.

    async def configure(self, config: TurnConfig) -> PromptContribution:
        own = config.settings.config
        self._fetches = own.shell_tool  # Without commands, the model is meant to reach no host.
        is_hosted = config.target.web_search != "disabled"
        self._searches = bool(own.search_service) and own.web_search != "disabled" and not is_hosted
        return PromptContribution()

    def listed_tools(self, spare_bytes: int) -> Sequence[ToolSpec]:
        specs = [_SEARCH_TOOL.spec()] * self._searches
        return specs if tools_bytes(specs) <= spare_bytes else ()

    def tools(self) -> Iterator[Tool]:
        if self._fetches:
            yield Tool("web_fetch", _FETCH, WebFetch, self._fetch, "independent")
        if self._searches:
            yield _SEARCH_TOOL

    async def _fetch(self, call: Call, arguments: WebFetch) -> ToolOutput:
        from triode.actors.extensions.web_requests import fetch_text
        from triode.pipeline.web import page_of

        async def read() -> str:
            refuse_placeholders(url := arguments.url)
            if arguments.page == 1 or url not in self._texts:
                # Redacted whole, since a page could end in the middle of a secret.
                text = call.journal.redactor.redact(await fetch_text(call, url))
                self._texts = dict([*self._texts.items()][1 - _KEPT_PAGES :]) | {url: text}
            return page_of(self._texts[url], arguments.page, call.output_limit)

        return await run_shown(call, "web_fetch", arguments, read)


async def _search(call: Call, arguments: Search) -> ToolOutput:
    from triode.actors.extensions.web_requests import search

    results = await search(call.settings, arguments.query)
    await call.journal.start(item := WebSearch(call.id, arguments.query))
    return ToolOutput(results, item=item)


_SEARCH_TOOL = Tool("web_search", _SEARCH, Search, _search, "independent")
