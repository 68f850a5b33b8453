"""Collects elements to find from folders of HTML."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from raytune_vlm.errors import UserError
from raytune_vlm.settings import Settings, fingerprint
from raytune_vlm.tasks.episodes import Collection, Episode, Line
from raytune_vlm.tasks.gui.live import collected
from raytune_vlm.tasks.gui.live.browser import Browser, PageError, programs
from raytune_vlm.tasks.gui.live.phrases import phrases_of

_SUFFIXES = (".html", ".htm", ".xhtml")
_LARGEST_PAGE = 20 << 20
_SCROLL = "scrollTo({left: 0, top: arguments[0], behavior: 'instant'}); return scrollY"


class SiteOptions(Settings):
    html: list[str] = []
    unseen: list[str] = []
    hold_out: float = Field(0.1, ge=0, lt=1)
    zoom: float = Field(1, ge=0.5, le=4)
    viewport: tuple[int, int] = (1280, 720)
    pages: int | None = Field(None, ge=1)
    screens: int = Field(3, ge=1, le=100)
    phrases: int = Field(0, ge=0, le=1000)

    @field_validator("viewport", mode="before")
    @classmethod
    def _sides(cls, text: Any) -> tuple[int, int]:
        found = re.fullmatch(r"(\d{3,4})[xX\u00d7](\d{3,4})", str(text))
        if not found or not all(100 <= int(side) <= 2560 for side in found.groups()):
            raise ValueError("write it as 1280x720, with sides from 100 to 2560")
        return int(found[1]), int(found[2])


def _pages_in(folder: str) -> list[str]:
    """In an order that is spread over the site, and the same wherever the folder is."""
    if not os.path.isdir(folder):
        raise UserError(f"{folder} is not a folder on this machine")
    files = (file for file in Path(folder).rglob("*") if file.suffix.lower() in _SUFFIXES and not file.is_dir())
    if not (pages := [file.relative_to(folder).as_posix() for file in files]):
        raise UserError(f"{folder} holds no {', '.join(_SUFFIXES)} file")
    return sorted(pages, key=fingerprint)


def _site_names(folders: Sequence[str]) -> list[str]:
    """The fewest last parts of their paths that tell them apart, since many a site's folder is called `html`."""
    real = [Path(folder).resolve() for folder in folders]
    for at, folder in enumerate(real):
        if any(folder.is_relative_to(other) for other in real[:at] + real[at + 1 :]):
            raise UserError(f"{folders[at]} is given twice, or is inside another site's folder")

    def name(parts: tuple[str, ...]) -> str:
        ends = (parts[-size:] for size in range(1, len(parts) + 1))
        return "/".join(next(end for end in ends if sum(Path(one).parts[-len(end) :] == end for one in folders) == 1))

    return [name(Path(folder).parts) for folder in folders]


class Sites(Collection):
    def __init__(self, folder: str, options: SiteOptions) -> None:
        self._folder, self._options, self._beyond = folder, options, 0
        self._pages: list[tuple[str, str, str]] = []
        sites = options.html + options.unseen
        for site, name in zip(sites, _site_names(sites), strict=True):
            pages = _pages_in(site)
            self._pages += [(site, name, page) for page in pages[: options.pages]]
            self._beyond += len(pages[options.pages or len(pages) :])
        self.count = len(self._pages)
        programs()

    @contextmanager
    def environment(self) -> Iterator[Callable[[int], Episode]]:
        with Browser(self._options.viewport, self._options.zoom) as browser:
            yield functools.partial(self._episode, browser)

    def _episode(self, browser: Browser, number: int) -> Episode:
        yield from ()  # no model is asked
        site, name, page = self._pages[number]
        split = "test" if site in self._options.unseen else collected.split_of(f"{name}/{page}", self._options.hold_out)
        line = {"site": name, "page": page, "split": split, "elements": [], "steps": [], "left_out": []}
        try:
            records, left_out = self._screens(browser, Path(site, page), self._options.phrases * (split == "train"))
        except PageError as error:
            browser.close()  # a script of that page may still be running
            return line | {"reject": str(error)}
        reject = None if records else "it shows no element with a name of its own"
        return line | {"elements": records, "left_out": left_out, "reject": reject}

    def _screens(self, browser: Browser, file: Path, phrases: int) -> tuple[list[dict[str, Any]], list[str]]:
        """From the top, a whole screen further each time, while the page goes on for at least half of one."""
        if not file.is_file() or file.stat().st_size > _LARGEST_PAGE:
            raise PageError(f"it is not a readable file of at most {_LARGEST_PAGE >> 20} MiB")
        browser.open(file)
        records, left_out, height = [], [], self._options.viewport[1]
        for screen in range(self._options.screens):
            if (top := browser.run(_SCROLL, screen * height)) < (screen - 0.5) * height:
                break
            screenshot = browser.screenshot()
            elements, reasons = collected.elements_of(*browser.controls())
            left_out += reasons
            if elements:
                image = collected.save_image(self._folder, screenshot)
                records.append({"scroll": round(top), "img_url": image, "element": elements})
                if phrases:
                    names = [one["instruction"] for one in elements]
                    records[-1]["phrases"] = phrases_of(browser.words(), names, phrases)
        return records, left_out

    def finish(self, lines: Sequence[Line]) -> dict[str, Any]:
        first = lines[0] | {"left_out": lines[0]["left_out"] + ["page(s) beyond --pages"] * self._beyond}
        return collected.write(self._folder, [first, *lines[1:]], self._options.model_dump(mode="json"), {})
