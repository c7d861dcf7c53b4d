import json
from functools import cache

from rnowflow import tool

HOME_PAGE = "file:///site/index.html"


@cache
def page():
    """Open the page once per episode. The module `browser` is in the sandbox's image."""
    from browser import Browser

    browser = Browser()
    browser.open(HOME_PAGE)
    return browser


@tool(sandbox=True)
def read() -> str:
    """Read the page."""
    return page().evaluate("document.body.innerText")


@tool(sandbox=True)
def click(link: str) -> str:
    """Follow the link with this text."""
    address = page().evaluate(f"[...document.links].find((a) => a.innerText == {json.dumps(link)})?.href")
    if address is None:
        return f"There is no such link. The page says: {read()}"
    page().open(address)
    return read()
