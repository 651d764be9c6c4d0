"""Finds the folders that a path with the time in it stood for at a script's earlier starts."""

import glob
import os
import re

#: A date and perhaps a time, a time alone, or the seconds since 1970.
_TIME = re.compile(
    r"(?<!\d)(?:20\d\d[-_.]?[01]\d[-_.]?[0-3]\d[\d_.:T -]*|\d\d([-_:])\d\d\1\d\d|[12]\d{9}[\d.]*)(?<=\d)"
)
#: Each takes a look into storage, and a job's own are among the newest.
_MOST = 32


def earlier_folders(path: str) -> list[str]:
    """The oldest comes first. There are none if `path` exists, or has no time in it."""
    if "://" in path or not _TIME.search(path) or os.path.exists(path):
        return []
    template = _TIME.sub("\0", path)
    pattern = "*".join(map(glob.escape, template.split("\0")))
    return sorted(each for each in glob.glob(pattern) if _TIME.sub("\0", each) == template)[-_MOST:]
