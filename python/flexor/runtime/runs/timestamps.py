"""Dates and times in paths, which make a script name another folder at each start."""

import glob
import os
import re
import time

_TIME_OF_DAY = r"[-_.T ]{0,2}\d\d(?:(?:[-_:.]?\d\d){1,2}(?:\.\d+|[-_]?\d{6})?)?"
_DATE = rf"20\d\d[-_.]?[01]\d[-_.]?[0-3]\d(?:{_TIME_OF_DAY})?"
_CLOCK = r"\d\d[-_:]\d\d[-_:]\d\d"
_SECONDS = r"[12]\d{9}(?:\.?\d+)?"
#: A whole date, time of day or Unix time. It is strict, since a false match would resume from a wrong folder.
_TIMESTAMP = rf"(?<!\d)(?:{_DATE}|{_CLOCK}|{_SECONDS})(?!\d)"
#: Any digits that may be part of a time. It is loose, since an omitted one would make a run look new at each start.
#: Checkpoints hold digests of the text that it leaves, so it can be neither changed nor replaced by `_TIMESTAMP`.
_TIME_LIKE_DIGITS = r"\d{4,}|\d\d(?:[-_:]\d\d)+"
#: A script's clock may be in any zone.
_DAY = 86400
#: Each folder costs a read from storage, and a job's own are among the newest.
_MAX_FOLDERS = 32


def earlier_folders(path: str) -> list[str]:
    """The folders that `path` named at earlier starts, oldest first. Empty if it exists, or lacks the present time."""
    parts = parts_around_now(path)
    if "://" in path or len(parts) == 1 or os.path.exists(path):
        return []
    folders = glob.glob("*".join(map(glob.escape, parts)))
    return sorted(each for each in folders if re.fullmatch(_TIMESTAMP.join(map(re.escape, parts)), each))[
        -_MAX_FOLDERS:
    ]


def parts_around_now(path: str) -> list[str]:
    """`path`, split at each timestamp that could be the present time."""
    return re.sub(_TIMESTAMP, lambda it: "\0" if _is_now(it[0]) else it[0], path).split("\0")


def without_now(text: str) -> str:
    """Without the present date and time. A date or a clock time alone stays, since it may be a trial's setting."""
    stamps = [each for each in re.findall(_TIMESTAMP, text) if _is_now(each)]
    has_date = any(not re.fullmatch(_CLOCK, each) for each in stamps)
    digits = sum(map(str.isdigit, "".join(stamps)))
    return "".join(parts_around_now(text)) if has_date and digits > len("20261231") else text


def without_timestamps(text: str) -> str:
    return re.sub(_TIME_LIKE_DIGITS, "", text)


def _is_now(text: str) -> bool:
    now = time.time()
    digits = re.sub(r"\D", "", text)
    dates = [time.strftime("%Y%m%d", time.gmtime(now + days * _DAY)) for days in (-1, 0, 1)]
    return bool(re.fullmatch(_CLOCK, text)) or digits[:8] in dates or abs(int(digits[:10]) - now) < _DAY
