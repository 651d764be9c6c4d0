"""Saves and restores what training changes outside any `state_dict`, in a model's modules and in plain schedulers."""

import collections
from collections.abc import Collection, Sequence
from typing import Any
from urllib.parse import unquote

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...checkpoint import Checkpointer, boxes, checksums
from ...checkpoint.contents import Found
from ...checkpoint.live import LiveCopy
from ...checkpoint.state import module_key, unwrapped
from .trackers import ModuleTracker, SchedulerTracker, Tracker

#: The attributes' entry in a checkpoint. A tensor's name there is `<owner>.<attribute>:<how to restore it>`.
KEY = "loop's attributes"

#: A scheduler's name, the scheduler, and the names of the attributes to track in it.
PlainScheduler = tuple[str, object, Collection[str]]


class SavedAttributes:
    """Attributes are saved as buffers: a rank gets its own back, and at another size the first rank's."""

    def __init__(self) -> None:
        self._loaded: dict[str, Tensor] = {}
        self._loaded_step = 0
        self._has_begun = False
        self._has_stepped = False
        #: By the owner's name and a dot.
        self._modules: dict[str, ModuleTracker] = {}
        #: The same, and the schedulers' too.
        self._trackers: dict[str, Tracker] = {}
        #: Schedulers that a restart could not tell apart. They are allowed as long as they have no state.
        self._ambiguous: list[tuple[object, SchedulerTracker]] = []
        #: The checksum of all tensors that were read at the last snapshot.
        self._digest = b""

    def load(self, store: Checkpointer | LiveCopy, found: Found | None) -> None:
        """It is collective. A tensor whose shape differed between ranks starts again at another size."""
        if found is None:
            return
        contents = found.contents
        keys = [key for key in (*contents.tensors, *contents.aliases) if key.startswith(f"{KEY}/")]
        targets = {
            key: torch.empty(saved.whole, dtype=saved.dtype, device="cpu")
            for key in keys
            if (saved := contents.tensor(key)) and contents.is_loadable(saved.key, [boxes.whole(saved.whole)])
        }
        if keys:
            store.read(lambda _: list(targets.items()), step=found.step)
        self._loaded = {unquote(key.partition("/")[2]): tensor for key, tensor in targets.items()}
        self._loaded_step = found.step

    def begin(self, model: nn.Module, schedulers: Sequence[PlainScheduler] = ()) -> set[str]:
        """Start tracking, restore what was loaded, and return the names of its owners. Only the first call acts."""
        if self._has_begun:
            return set()
        self._has_begun = True
        modules = (it for it in unwrapped(model).named_modules() if not isinstance(it[1], DistributedDataParallel))
        # The dot gives a wrapper's inner module the wrapper's name.
        self._modules = {unquote(module_key("", f"{name}.")): ModuleTracker(module) for name, module in modules}
        self._trackers = dict(self._modules)
        counts = collections.Counter(name for name, *_ in schedulers)
        for name, scheduler, names in schedulers:
            if counts[name] == 1:
                self._trackers[f"{name}."] = SchedulerTracker(scheduler, names)
            else:
                self._ambiguous.append((scheduler, SchedulerTracker(scheduler, names)))
        return self._restore()

    def before_update(self) -> None:
        if not self._has_stepped:
            for tracker in self._modules.values():
                tracker.record_outputs()

    def end_step(self) -> None:
        if self._has_begun and not self._has_stepped:
            self._has_stepped = True
            self._compare_tensors()
            for tracker in self._modules.values():
                tracker.end_first_step()

    def entry(self) -> dict[str, nn.Module]:
        """What to add to a snapshot's state.

        A module that has a cache in it adds nothing: its numbers, such as a length, would not fit the lost cache.
        """
        self._compare_tensors()
        if scheduler := next((owner for owner, tracker in self._ambiguous if tracker.changes()), None):
            raise ambiguous_schedulers(scheduler)
        changes = {owner: tensors for owner, tracker in self._trackers.items() if (tensors := tracker.changes())}
        for name, module in self._modules.items() if changes else ():
            if (holders := changes.keys() & _holders_of(name)) and module.has_cache():
                changes = {owner: tensors for owner, tensors in changes.items() if owner not in holders}
        kept = {owner + name: it for owner, tensors in changes.items() for name, it in tensors.items()}
        return {KEY: _Buffers(kept)} if kept else {}

    def _restore(self) -> set[str]:
        saved: dict[str, dict[tuple[str, str], Tensor]] = {}
        for key, tensor in self._loaded.items():
            name, _, how = key.rpartition(":")
            owner, _, attribute = name.rpartition(".")
            saved.setdefault(owner, {})[attribute, how] = tensor
        for owner, tensors in saved.items():
            if tracker := self._trackers.get(f"{owner}."):
                tracker.restore(tensors, self._loaded_step)
        self._loaded = {}
        return set(saved)

    def _compare_tensors(self) -> None:
        """While no tensor changes, one checksum over all of them avoids a checksum for each."""
        trackers = (each for each in self._trackers.values() if each.tensors)
        tensors = [(tracker, name, it) for tracker in trackers for name, it in tracker.tensors_to_compare()]
        if tensors and (digest := checksums.of_tensors(it.detach() for *_, it in tensors)) != self._digest:
            self._digest = digest
            for tracker, name, tensor in tensors:
                tracker.compare(name, tensor)


def ambiguous_schedulers(scheduler: object) -> ValueError:
    return ValueError(
        f"two {type(scheduler).__name__} schedulers are not in `state`, and a restart could not tell them apart: "
        'pass them to Loop, as in `state={"schedulers": [first, second]}`. Each needs a `state_dict`'
    )


class _Buffers(nn.Module):
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return self._tensors


def _holders_of(name: str) -> list[str]:
    """The names of a module and of all modules that contain it."""
    return [".", *(name[: at + 1] for at, letter in enumerate(name) if letter == ".")]
