"""Finds a run's own checkpoints among those of a script that may skip its finished runs after a restart."""

import dataclasses
import json
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from . import traits
from .traits import FIRM, SETTING, TRIAL, WEIGHTS, Marks

#: What a snapshot says of its run. Those of earlier releases lack the entries.
Record = Mapping[str, Any]


class Ambiguous(Exception):
    """The saved run may be this one, or an earlier one that the script has skipped."""


@dataclasses.dataclass(frozen=True)
class Identity:
    """What tells a run from the script's others."""

    #: A digest of its data and settings, which is the same after a restart.
    label: int
    #: The learning rate, which is too, unless the script scales it by the number of ranks.
    rate: float
    marks: Marks

    def record(self) -> dict[str, Any]:
        return {"label": self.label, "rate": self.rate, "size": _size(), "marks": json.dumps(self.marks)}

    def matches(self, saved: Record, is_scaled: bool = False) -> bool:
        return saved["label"] == self.label and self.has_rate_of(saved, is_scaled)

    def has_rate_of(self, saved: Record, is_scaled: bool = False) -> bool:
        """With `is_scaled`, the rate has followed the number of ranks, or its square root."""
        growth = _size() / saved["size"]
        factors = (growth, math.sqrt(growth)) if is_scaled else (1,)
        return any(math.isclose(saved["rate"] * it, self.rate) for it in factors)

    def conflicts(self, saved: Record) -> list[str]:
        """The marks which show that `saved` is another trial. After a resize, a variable may only follow the size."""
        firm = FIRM if saved["size"] == _size() else (SETTING, TRIAL)
        return sorted(name for name in self._differences(saved) if name.startswith(firm))

    def may_be_try_of(self, earlier: "Identity") -> bool:
        """A sweep that gives a trial up by an exception goes on to one that must not resume it."""
        names = traits.differences(self.marks, earlier.marks)
        return self.label == earlier.label and not any(name.startswith(FIRM) for name in names)

    def runs_to_pass(self, saved: Record, find_later: Callable[[], list[Record]]) -> int:
        """How many paths to go on from the one that has `saved`. `find_later` gives the records at the next ones."""
        unsure = self._differences(saved) - (set() if saved["is_final"] else {WEIGHTS})
        if self.matches(saved) and not unsure:
            return 0
        records = [saved, *find_later()]
        if passed := self._closest(records):
            return passed
        if TRIAL in unsure:
            return next((place for place, it in enumerate(records) if not self._is_other_trial(it)), len(records))
        if not is_this_job(saved["job"]):
            return 0
        if saved["is_final"] and self.conflicts(saved):
            if all(map(self.conflicts, records)):
                return len(records)
            if self.matches(saved):
                raise Ambiguous
        return 0 if self.matches(saved) else self._by_label(records)

    def own_among(self, records: Mapping[str, Record]) -> str | None:
        """The path of this job's run that agrees with this one in all but perhaps its initial weights."""
        differences = {
            path: self._differences(it)
            for path, it in records.items()
            if is_this_job(it.get("job")) and (self.matches(it) or self.matches(it, is_scaled=True))
        }
        own = [path for path, names in differences.items() if names <= {WEIGHTS}]
        return min(own, key=lambda path: len(differences[path]), default=None)

    def _closest(self, records: list[Record]) -> int:
        """The first among equals. Another job's script may have been edited, so all its marks must agree."""

        def distance(place: int) -> tuple[bool, int, int]:
            record = records[place]
            names = self._differences(record)
            if place == 0:
                is_other = not self._may_be(record) or self._is_other_trial(record)
            else:
                agrees = names <= {WEIGHTS} or (is_this_job(record["job"]) and not self.conflicts(record))
                is_other = not (agrees and self.matches(record))
            firm = sum(name.startswith(FIRM) for name in names)
            return (True, 0, 0) if is_other else (False, firm, len(names))

        return min(range(len(records)), key=distance)

    def _by_label(self, records: list[Record]) -> int:
        """The first record has another label or rate, and no marks speak for a later one."""
        later = {place: it for place, it in enumerate(records) if place and is_this_job(it["job"])}
        if self._may_be(records[0]):
            if any(map(self.matches, later.values())):
                raise Ambiguous
            return 0
        for place, record in later.items():
            if self.matches(record, is_scaled=True):
                return place
        raise Ambiguous

    def _is_other_trial(self, saved: Record) -> bool:
        return TRIAL in self._differences(saved)

    def _may_be(self, saved: Record) -> bool:
        """An unfinished run resumes in spite of any change."""
        return not saved["is_final"] or self.matches(saved) or self.matches(saved, is_scaled=True)

    def _differences(self, saved: Record) -> set[str]:
        return traits.differences(self.marks, json.loads(saved.get("marks", "{}")))


def job() -> str | None:
    return os.environ.get("FLEXOR_JOB_UID") or ("launcher" if "TORCHELASTIC_RUN_ID" in os.environ else None)


def is_this_job(name: str | None) -> bool:
    """A launcher outside any job has no name that tells it from an earlier one, but knows that it has restarted."""
    if name is None or name != job():
        return False
    is_restart = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0 or int(os.environ.get("FLEXOR_ROUND", 1)) > 1
    return name != "launcher" or is_restart


def is_restart_in_job() -> bool:
    return "FLEXOR_JOB_UID" in os.environ and int(os.environ.get("FLEXOR_ROUND", 1)) > 1


def _size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))
