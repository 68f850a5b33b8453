"""Opens our pages in Chromium, and holds each to what all must keep to."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(2)>\"'&amp;{{ 7*7 }}"
_OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
_BROKEN_PICTURES = """async () => {
    const loads = [...document.querySelectorAll("image")].map(one => {
        const picture = new Image();
        picture.src = one.getAttribute("href");
        return picture.decode();
    });
    return (await Promise.allSettled(loads)).filter(load => load.status != "fulfilled").length;
}"""


@contextmanager
def chromium():
    """Yields a function from a file to its page."""
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not program:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_OFFLINE)
        yield lambda file: _open(browser, Path(file))
        browser.close()


def _open(browser, file):
    page, requests, complaints = browser.new_page(viewport={"width": 1200, "height": 900}), [], []
    page.set_default_timeout(20_000)
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
    page.goto(file.as_uri())
    assert page.evaluate(_BROKEN_PICTURES) == 0
    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
    assert not complaints  # such as a malformed path, or anything that the page's policy had to block
    assert page.locator("script, img, iframe, link, a, [onerror], [onload]").count() == 0
    for width in (400, 1200):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


def table(page, name):
    """The cells' texts, by row."""
    return page.locator(f"#{name} tr").evaluate_all("rows => rows.map(row => [...row.cells].map(c => c.innerText))")


def shares(shape, picture):
    """A shape's left, top, right and bottom on the screen, as shares of its picture."""
    inner, outer = shape.bounding_box(), picture.bounding_box()
    left, top = (inner["x"] - outer["x"]) / outer["width"], (inner["y"] - outer["y"]) / outer["height"]
    return [left, top, left + inner["width"] / outer["width"], top + inner["height"] / outer["height"]]
