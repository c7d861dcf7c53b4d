from functools import cache
from urllib.parse import quote

from rnowflow import ToolArgs, tool

SQUARE = """<div style="float: left; width: 256px; height: 256px; background: {0}"
    onclick="document.title = 'You clicked {0}.'"></div>"""


@cache
def page(*colours: str):
    """Open the page once per episode. The module `browser` is in the sandbox's image."""
    from browser import Browser

    browser = Browser(width=512, height=512)
    browser.open("data:text/html," + quote('<body style="margin: 0">' + "".join(map(SQUARE.format, colours))))
    return browser


@tool(sandbox=True)
def look(args: ToolArgs) -> dict:
    """Take a screenshot."""
    return page(*args.metadata["squares"]).screenshot()


@tool(sandbox=True)
def click(x: int, y: int, args: ToolArgs) -> str:
    """Click a point, from 0 to 511 each way."""
    browser = page(*args.metadata["squares"])
    browser.click(x, y)
    return browser.evaluate("document.title") or "Nothing is there."
