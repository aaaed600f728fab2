"""Markup built as a tree, so that text can never become a tag."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, tostring

from triode.ui.text import printable


def tag(name: str, *children: Element | str | None, **attributes: object) -> Element:
    """An attribute's underscores become hyphens, and one at its end is dropped."""
    named = {key.rstrip("_").replace("_", "-"): printable(str(v)) for key, v in attributes.items()}
    element = Element(name, named)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child:
            element.text = (element.text or "") + printable(child)
    return element


def table(header: Iterable[str], rows: Iterable[Iterable[Element | str]]) -> Element:
    head = tag("thead", tag("tr", *(tag("th", cell, scope="col") for cell in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body), class_="scrolls")


def markup(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")
