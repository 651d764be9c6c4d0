"""The manual's links, and the messages that it quotes."""

import re

import pytest
from harness import ROOT

from .pages import PAGES, prose


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_relative_link_leads_to_a_file_and_a_heading_that_exist(page):
    broken = []
    for path, anchor in relative_links(page):
        if not path.exists():
            broken.append(str(path))
        elif anchor and anchor not in anchors(path):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_each_page_can_be_reached_from_the_readme():
    reached = set()
    waiting = [ROOT.resolve() / "README.md"]
    while waiting:
        page = waiting.pop()
        reached.add(page)
        waiting += [path for path, _ in relative_links(page) if path.suffix == ".md" and path not in reached]
    assert {page.resolve() for page in PAGES} - reached == set()


def test_each_message_and_reason_that_troubleshooting_lists_is_in_the_source():
    files = [*ROOT.glob("crates/*/src/**/*.rs"), *ROOT.glob("python/**/*.py"), *ROOT.glob("scripts/*.py")]
    source = "\n".join(file.read_text() for file in files)
    source = re.sub(r'\\\n\s*|"\n\s*f?"', "", source)  # Joins strings that go on in the next line.

    quotes = re.findall(r"^\| `([^`]+)` \|", prose("docs/troubleshooting.md"), re.MULTILINE)
    assert len(quotes) > 50
    assert [quote for quote in quotes if not all(part.strip() in source for part in quote.split("…"))] == []


def relative_links(page):
    """Yield the file and the anchor of each link that has no scheme."""
    text = re.sub(r"`[^`]*`", "", prose(page))
    for target in re.findall(r"\]\(([^)\s]+)\)", text):
        if not re.match(r"[a-z]+:", target):
            path, _, anchor = target.partition("#")
            yield (page.parent / path if path else page).resolve(), anchor


def anchors(page):
    """The anchors that GitHub gives the page's headings. It numbers those that repeat."""
    found = []
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        found.append(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-"))
    return {*found, *(f"{anchor}-{number}" for anchor in found for number in range(1, found.count(anchor)))}
