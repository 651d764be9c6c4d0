"""Compares a run with the records of saved runs. After a restart, a script may skip the runs that it has finished."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from . import job, traits
from .traits import FIELD, SETTING, STRONG, TRIAL, WEIGHTS, Traits

#: What a checkpoint says of its run. Those of earlier releases lack the entries.
Record = Mapping[str, Any]


class AmbiguousRunError(Exception):
    """The saved run may be this one, or an earlier one that the script has skipped."""


@dataclasses.dataclass(frozen=True)
class Identity:
    """What tells a run from the script's others."""

    #: A digest of its data and settings, which is the same after a restart.
    label: int
    #: The initial learning rate. It is the same after a restart, unless the script scales it by the number of ranks.
    rate: float
    traits: Traits

    def record(self) -> dict[str, Any]:
        return {"label": self.label, "rate": self.rate, "size": job.world_size(), "marks": json.dumps(self.traits)}

    def matches(self, saved: Record) -> bool:
        """Whether the label and the learning rate are the same."""
        return saved["label"] == self.label and math.isclose(saved["rate"], self.rate)

    def has_compatible_rate(self, saved: Record) -> bool:
        """Whether the learning rate is the same, or has only followed the number of ranks."""
        return math.isclose(saved["rate"], self.rate) or self._has_scaled_rate(saved)

    def conflicts(self, saved: Record) -> list[str]:
        """The traits which show that `saved` is another trial. Variables do not after a resize: they may follow it."""
        strong = STRONG if saved["size"] == job.world_size() else (SETTING, TRIAL)
        return sorted(name for name in self._differences(saved) if name.startswith(strong))

    def may_be_retry_of(self, earlier: "Identity") -> bool:
        """It is not if a sweep has given up a trial by an exception, and has gone on to the next."""
        names = traits.differences(self.traits, earlier.traits)
        return self.label == earlier.label and not any(name.startswith(STRONG) for name in names)

    def runs_to_skip(self, saved: Record, find_later: Callable[[], list[Record]]) -> int:
        """How many numbered paths lie between the one that has `saved` and this run's own.

        `find_later` gives the records at the following paths. It is called only if `saved` leaves a doubt.
        """
        doubts = self._differences(saved) - (set() if saved["is_final"] else {WEIGHTS})
        if self.matches(saved) and not doubts:
            return 0
        records = [saved, *find_later()]
        if closest := self._closest(records):
            return closest
        if TRIAL in doubts:
            return next((index for index, it in enumerate(records) if not self._is_other_trial(it)), len(records))
        if not job.is_current(saved["job"]):
            return 0
        if saved["is_final"] and self.conflicts(saved):
            if all(map(self.conflicts, records)):
                return len(records)
            if self.matches(saved):
                raise AmbiguousRunError
        return 0 if self.matches(saved) else self._by_label(records)

    def own_among(self, records: Mapping[str, Record]) -> str | None:
        """The path of this job's run that agrees with this one in everything, except perhaps the initial weights."""
        differences = {
            path: self._differences(it)
            for path, it in records.items()
            if job.is_current(it.get("job")) and self._is_compatible(it)
        }
        own = [path for path, names in differences.items() if _are_minor(names)]
        return min(own, key=lambda path: len(differences[path]), default=None)

    def _closest(self, records: list[Record]) -> int:
        """The index of the record with the fewest differing traits, and of several such the first.

        Another job's script may have been edited, so a later record of another job must agree in all but the weights.
        """

        def distance(index: int) -> tuple[bool, int, int]:
            record = records[index]
            names = self._differences(record)
            if index == 0:
                is_other = not self._may_resume(record) or self._is_other_trial(record)
            else:
                agrees = _are_minor(names) or (job.is_current(record["job"]) and not self.conflicts(record))
                is_other = not (agrees and self.matches(record))
            strong = sum(name.startswith(STRONG) for name in names)
            return (True, 0, 0) if is_other else (False, strong, len(names))

        return min(range(len(records)), key=distance)

    def _by_label(self, records: list[Record]) -> int:
        """The index of this run's record, when the first has another label or rate and no traits point to another."""
        later = {index: it for index, it in enumerate(records) if index and job.is_current(it["job"])}
        if self._may_resume(records[0]):
            if any(map(self.matches, later.values())):
                raise AmbiguousRunError
            return 0
        for index, record in later.items():
            if record["label"] == self.label and self._has_scaled_rate(record):
                return index
        raise AmbiguousRunError

    def _may_resume(self, saved: Record) -> bool:
        """An unfinished run resumes in spite of any change."""
        return not saved["is_final"] or self._is_compatible(saved)

    def _is_compatible(self, saved: Record) -> bool:
        return saved["label"] == self.label and self.has_compatible_rate(saved)

    def _has_scaled_rate(self, saved: Record) -> bool:
        """Whether the rate has changed in proportion to the number of ranks, or to its square root."""
        growth = job.world_size() / saved["size"]
        return any(math.isclose(saved["rate"] * factor, self.rate) for factor in (growth, math.sqrt(growth)))

    def _is_other_trial(self, saved: Record) -> bool:
        return TRIAL in self._differences(saved)

    def _differences(self, saved: Record) -> set[str]:
        return traits.differences(self.traits, json.loads(saved.get("marks", "{}")))


def _are_minor(differences: set[str]) -> bool:
    """Whether one run may differ in all of these from one start to the next."""
    return all(name == WEIGHTS or name.startswith(FIELD) for name in differences)
