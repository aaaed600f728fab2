"""Turns a web page into Markdown and pages, and speaks to search services."""

import re
from collections.abc import Mapping
from contextlib import suppress
from email.message import EmailMessage
from typing import Any, NamedTuple
from urllib.parse import urljoin

import msgspec
from bs4 import BeautifulSoup, Tag, UnicodeDammit
from markdownify import MarkdownConverter
from msgspec import Struct

from triode.pipeline.config.schema import SearchService
from triode.pipeline.errors import TriodeError
from triode.pipeline.headers import checked_headers

_NOT_CONTENT = {"head", "script", "style", "noscript", "template", "svg", "nav", "footer"}
# The converter would join the text of these to that of their neighbours.
_BLOCKS = ("aside", "details", "summary", "header", "form", "fieldset", "legend", "address")
# For each start tag, the open elements that it ends.
_ENDED_BY = {
    "p": ("p",),
    "li": ("p", "li"),
    **dict.fromkeys(("dt", "dd"), ("p", "dt", "dd")),
    **dict.fromkeys(("td", "th"), ("p", "td", "th")),
    "tr": ("p", "td", "th", "tr"),
    "tbody": ("p", "td", "th", "tr", "thead", "tbody"),
}
_TEXT_TYPES = r"text/.*|application/(.*\+)?(json|xml|javascript|x-sh|toml|yaml|octet-stream)"
_MAX_RESULTS, _MAX_SNIPPET = 8, 300
_USUAL_URLS = {
    "brave": "https://api.search.brave.com/res/v1/web/search",
    "tavily": "https://api.tavily.com/search",
}


class SearchRequest(NamedTuple):
    url: str
    headers: dict[str, str]
    params: dict[str, str] = {}
    json: dict[str, Any] | None = None


class _Result(Struct):
    url: str
    title: str | None = None
    content: str | None = None
    description: str | None = None


class _Results(Struct):
    """SearXNG and Tavily give `results`, and Brave gives them under `web`."""

    results: list[_Result] = []
    web: "_Results | None" = None


class _Page(BeautifulSoup):
    """Supplies the end tags that HTML lets a page leave out, which Python's parser does not."""

    def handle_starttag(self, name: str, *rest: Any, **options: Any) -> Tag | None:
        self.endData()
        while self.currentTag is not None and self.currentTag.name in _ENDED_BY.get(name, ()):
            self.popTag()
        return super().handle_starttag(name, *rest, **options)


def as_markdown(body: bytes, content_type: str, url: str) -> str:
    (header := EmailMessage())["content-type"] = content_type or "text/html"
    kind, charsets = header.get_content_type(), [header.get_content_charset("")]
    is_html = kind in ("text/html", "application/xhtml+xml")
    text = UnicodeDammit(body, [*filter(None, charsets)], is_html=is_html, user_encodings=["utf-8"])
    markup = text.unicode_markup or ""
    if "\0" in markup or not re.fullmatch(_TEXT_TYPES, kind):
        raise TriodeError(f"{url} is {kind}, and not text. Download it with a command.")
    return _from_html(markup, url) if is_html else markup


def page_of(text: str, number: int, most_bytes: int) -> str:
    """Pages end at the end of a line where they can."""
    data, starts, most_bytes = text.encode(), [0], max(most_bytes, 100)
    while len(data) - starts[-1] > most_bytes:
        end = starts[-1] + most_bytes
        end = data.rfind(b"\n", end - most_bytes // 2, end) + 1 or end
        while data[end] & 0xC0 == 0x80:  # Within a character.
            end -= 1
        starts.append(end)
    if number > len(starts):
        raise TriodeError(f"The last page is {len(starts)}.")
    page = data[starts[number - 1] : [*starts, len(data)][number]].decode()
    return f"{page}\n[page {number} of {len(starts)}]" if len(starts) > 1 else page


def search_request(service: SearchService, query: str, env: Mapping[str, str]) -> SearchRequest:
    key = env.get(service.key_variable or "", "").strip()
    if service.key_variable and not key:
        raise TriodeError(f"The search service needs a key in {service.key_variable}.")
    header = (
        {"x-subscription-token": key}
        if service.kind == "brave"
        else {"authorization": f"Bearer {key}"}
    )
    headers = checked_headers(header, "the search service") if key else {}
    url = service.url or _USUAL_URLS[service.kind]
    if service.kind == "tavily":
        return SearchRequest(url, headers, json={"query": query, "max_results": _MAX_RESULTS})
    as_json = {"format": "json"} if service.kind == "searxng" else {}
    return SearchRequest(url, headers, {"q": query, **as_json})


def search_results(body: bytes) -> str:
    try:
        answer = msgspec.json.decode(body, type=_Results)
    except (ValueError, RecursionError) as error:
        raise TriodeError(f"The search service gave no list of results: {error}") from None
    entries = []
    for result in (answer.web or answer).results[:_MAX_RESULTS]:
        about = re.sub(r"</?strong>", "", result.content or result.description or "")
        entries.append(f"{result.title or ''}\n{result.url}\n{about[:_MAX_SNIPPET]}".strip())
    return "\n\n".join(entries) or "Nothing was found."


def _is_main(tag: Tag) -> bool:
    return (tag.name == "main" or tag.get("role") == "main") and not tag.has_attr("hidden")


def _is_clutter(tag: Tag) -> bool:
    is_anchor = "headerlink" in tag.get_attribute_list("class")
    return tag.name in _NOT_CONTENT or tag.has_attr("hidden") or is_anchor


def _from_html(markup: str, url: str) -> str:
    # CSS selectors are avoided, since their library cannot parse any on Python 3.11.2.
    page = _Page(markup, "html.parser")
    main = page.find(_is_main) or page
    for element in main.find_all(_is_clutter):
        element.extract()
    for element in main.find_all(_BLOCKS):
        element.name = "div"
    for image in main.find_all("img"):
        image.replace_with(str(image.get("alt") or ""))
    for link in main.find_all("a", href=True):
        target = str(link["href"])
        del link["href"]
        if not target.startswith(("#", "javascript:", "data:")):
            with suppress(ValueError):
                link["href"] = urljoin(url, target)
    converter = MarkdownConverter(
        heading_style="ATX", bullets="-", escape_asterisks=False, escape_underscores=False
    )
    try:
        return str(converter.convert_soup(main)).strip()
    except RecursionError:  # Hundreds of tags were left open.
        return main.get_text("\n", strip=True)
