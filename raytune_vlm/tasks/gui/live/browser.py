"""A headless Chromium that loads local files and nothing else."""

import base64
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from raytune_vlm.errors import RunError, UserError
from raytune_vlm.tasks.gui.geometry import Place, Size, divided
from raytune_vlm.tasks.sources import require_extra

PATIENCE = 30  # seconds for a page to load, or for a script to answer
_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-dev-shm-usage", "--disable-smooth-scrolling", "--disable-lcd-text"),
    "--remote-debugging-pipe",  # so it opens no port, and ends with its driver
    "--host-resolver-rules=MAP * ~NOTFOUND",  # numeric addresses too
    *("--no-proxy-server", "--disable-quic", "--webrtc-ip-handling-policy=disable_non_proxied_udp"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-extensions"),
    *("--disable-breakpad", "--disable-domain-reliability", "--no-pings", "--no-first-run"),
    "--disable-features=MediaRouter,OptimizationHints,Translate,AutofillServerCommunication,NetworkTimeServiceQuerying",
)


class PageError(Exception):
    """A page could not be loaded or read."""


@dataclass(frozen=True)
class Control:
    """An element that is wholly in view, and that a click would reach."""

    name: str  # may be empty
    box: Place
    takes_text: bool


@dataclass(frozen=True)
class Word:
    text: str
    box: Place | None  # None if it is cut off, covered or broken over lines


def programs() -> tuple[str, str]:
    """The browser and its driver. Given both, Selenium never starts its manager, which downloads and reports."""
    require_extra("browser", "selenium", "a live browser")
    browser, driver = next(filter(None, map(shutil.which, _PROGRAMS)), None), shutil.which("chromedriver")
    if not (browser and driver):
        raise UserError("a live browser needs Chromium and chromedriver on PATH: apt install chromium chromium-driver")
    return browser, driver


def _reason(error: Exception) -> str:
    return (getattr(error, "msg", None) or str(error)).partition("\n")[0][:200]


class Browser:
    """Screenshots and positions are of the top left `size` of a `window`, both in CSS pixels."""

    def __init__(self, size: Size, zoom: float, window: Size | None = None) -> None:
        self._size, self._zoom, self._window = size, zoom, window or size
        self._driver: Any = None

    def __enter__(self) -> "Browser":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """The next page that is opened starts it anew."""
        driver, self._driver = self._driver, None
        if driver:
            driver.quit()

    def _start(self) -> None:
        browser, driver = programs()
        from selenium.webdriver import Chrome, ChromeOptions, ChromeService

        options = ChromeOptions()
        options.binary_location, options.unhandled_prompt_behavior = browser, "dismiss"
        options.timeouts = {"pageLoad": 1000 * PATIENCE, "script": 1000 * PATIENCE}
        options.ignore_local_proxy_environment_variables()
        options.add_experimental_option("excludeSwitches", ["disable-popup-blocking"])
        for flag in (*_FLAGS, *["--no-sandbox"] * (os.geteuid() == 0)):  # as root, it does not start with one
            options.add_argument(flag)
        try:
            with self._talking():
                self._driver = Chrome(options, ChromeService(driver))
            width, height = self._window
            screen = {"width": width, "height": height, "deviceScaleFactor": self._zoom, "mobile": False}
            self._send("Emulation.setDeviceMetricsOverride", **screen)
            self._send("Emulation.setFocusEmulationEnabled", enabled=True)
            self._send("Browser.setDownloadBehavior", behavior="deny")
            script = resources.files(__package__).joinpath("controls.js").read_text()
            self._send("Page.addScriptToEvaluateOnNewDocument", source=script)
        except PageError as error:
            raise RunError(f"{browser} did not start under {driver}: {error}") from None

    @contextmanager
    def _talking(self) -> Iterator[None]:
        from selenium.common import WebDriverException
        from urllib3.exceptions import HTTPError

        try:
            yield
        except (WebDriverException, HTTPError) as error:
            raise PageError(_reason(error)) from None

    def _send(self, command: str, **values: Any) -> Any:
        with self._talking():
            return self._driver.execute_cdp_cmd(command, values)

    def run(self, script: str, *arguments: Any) -> Any:
        """The body of one of our own functions. Any text goes in as an argument. A promise is waited for."""
        with self._talking():
            return self._driver.execute_script(script, *arguments)

    def open(self, file: Path) -> None:
        if not self._driver:
            self._start()
        self._send("Input.dispatchMouseEvent", type="mouseMoved", x=-1, y=-1)  # or the last page's pointer would hover
        with self._talking():
            self._driver.get(file.as_uri())
        if self.run("return location.protocol") != "file:":
            raise PageError("it leads away from the local files")

    def screenshot(self) -> bytes:
        """A PNG, once fonts are loaded and animations are at their end."""
        left, top = self.run("return raytuneVlm.settle()")
        clip = {"x": left, "y": top, "width": self._size[0], "height": self._size[1], "scale": 1}
        return base64.b64decode(self._send("Page.captureScreenshot", format="png", clip=clip)["data"])

    def controls(self) -> tuple[list[Control], list[str]]:
        """In the order of the document; and why each other one that reaches into view is left out."""
        found = self.run("return raytuneVlm.controls(...arguments)", *self._size)
        usable = [one for one in found if not one["fault"]]
        controls = [Control(one["name"], divided(one["box"], self._size), one["takesText"]) for one in usable]
        return controls, [one["fault"] for one in found if one["fault"]]

    def words(self) -> list[list[Word]]:
        """Those of each text node that reach into view."""
        return [
            [Word(one["text"], one["box"] and divided(one["box"], self._size)) for one in node]
            for node in self.run("return raytuneVlm.words(...arguments)", *self._size)
        ]

    def click(self, point: Sequence[float]) -> None:
        x, y = (min(share * side, side - 1) for share, side in zip(point, self._size, strict=True))
        self._send("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)
        for kind in ("mousePressed", "mouseReleased"):
            self._send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def type(self, text: str) -> None:
        """Key by key, into whatever has the focus. A line break is Enter."""
        for letter in text.encode(errors="replace").decode():
            key: dict[str, Any] = {"key": "Enter", "windowsVirtualKeyCode": 13} if letter == "\n" else {"key": letter}
            if letter.isascii() and (letter.isalnum() or letter == " "):
                key["windowsVirtualKeyCode"] = ord(letter.upper())
            self._send("Input.dispatchKeyEvent", type="keyDown", text=letter.replace("\n", "\r"), **key)
            self._send("Input.dispatchKeyEvent", type="keyUp", **key)
