"""Links in the manual, and pages that the code and recipes name, lead somewhere."""

import re

import pytest

from tests.harness import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def exists(base, link):
    name, _, anchor = link.partition("#")
    if not (file := base.parent / name if name else base).exists() or not anchor:
        return file.exists()
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", file.read_text()))
    return anchor in {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_lead_somewhere(page):
    links = re.findall(r'(?:\]\(|src=")(?!https://)([^)"\s]+)[)"]', re.sub(r"(?s)```.*?```", "", page.read_text()))
    assert [link for link in links if not exists(page, link)] == []


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()] == []


def test_the_pages_that_the_code_names_exist():
    files = [
        file
        for kind in ("py", "yaml")
        for top in ("raytune_vlm", "pipelines", "cluster", "examples")
        for file in ROOT.glob(f"{top}/**/*.{kind}")
    ]
    named = {link for file in files for link in re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text())}
    assert len(named) > 5 and [link for link in named if not exists(PAGES[0], link)] == []
