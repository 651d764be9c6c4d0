"""Reads the manual's Markdown files."""

import re

from harness import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
_CODE_BLOCK = re.compile(r"^```\w*\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def code_blocks(page):
    return _CODE_BLOCK.findall((ROOT / page).read_text())


def prose(page):
    """The page without its code blocks."""
    return _CODE_BLOCK.sub("", (ROOT / page).read_text())


def listing(page, name):
    """The file that the page prints, in a block whose first line is a comment with its name."""
    [block] = [block for block in code_blocks(page) if re.match(rf"# {re.escape(name)}(:|\n)", block)]
    return block


def lines_that_begin(page, start):
    """The lines of the page's code blocks that begin with `start`."""
    return [line for block in code_blocks(page) for line in block.splitlines() if line.startswith(start)]
