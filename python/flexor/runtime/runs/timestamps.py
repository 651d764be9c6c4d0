"""Dates and times in paths, which make a script name another folder at each start."""

import glob
import os
import re
import time

_DATE = r"20\d\d[-_.]?[01]\d[-_.]?[0-3]\d(?:[-_T ]?\d\d(?:[-_:.]?\d\d){1,2}(?:\.\d+)?)?"
_CLOCK = r"\d\d[-_:]\d\d[-_:]\d\d"
_SECONDS = r"[12]\d{9}(?:\.?\d+)?"
_TIME = rf"(?<!\d)(?:{_DATE}|{_CLOCK}|{_SECONDS})(?!\d)"
#: A script's clock may be in any zone.
_DAY = 86400
#: Each takes a look into storage, and a job's own are among the newest.
_MOST = 32


def earlier_folders(path: str) -> list[str]:
    """Those that `path` was at earlier starts, oldest first. None if it exists, or lacks the present time."""
    parts = parts_around_now(path)
    if "://" in path or len(parts) == 1 or os.path.exists(path):
        return []
    folders = glob.glob("*".join(map(glob.escape, parts)))
    return sorted(each for each in folders if re.fullmatch(_TIME.join(map(re.escape, parts)), each))[-_MOST:]


def parts_around_now(path: str) -> list[str]:
    return re.sub(_TIME, lambda it: "\0" if _is_now(it[0]) else it[0], path).split("\0")


def undated(text: str) -> str:
    """Without dates and times, which change at each start."""
    return re.sub(r"\d{4,}|\d\d(?:[-_:]\d\d)+", "", text)


def _is_now(text: str) -> bool:
    now = time.time()
    digits = re.sub(r"\D", "", text)
    dates = [time.strftime("%Y%m%d", time.gmtime(now + days * _DAY)) for days in (-1, 0, 1)]
    return bool(re.fullmatch(_CLOCK, text)) or digits[:8] in dates or abs(int(digits[:10]) - now) < _DAY
