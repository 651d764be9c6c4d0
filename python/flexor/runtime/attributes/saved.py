"""Keeps what training changes beside any `state_dict`: a model's counters and unsaved buffers, and plain schedulers."""

import collections
from collections.abc import Collection, Sequence
from typing import Any
from urllib.parse import unquote

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...checkpoint import Checkpointer, boxes, checksums
from ...checkpoint.checkpointer import Found
from ...checkpoint.state import module_key, unwrapped
from ...loop._unsaved import two_of_a_kind
from .trackers import Watch

#: Their entry in a checkpoint. A tensor's name there is `<owner>.<attribute>:<how to restore it>`.
KEY = "loop's attributes"


class Attributes:
    """They are saved as buffers: a rank gets its own back, and at another size the first rank's."""

    def __init__(self) -> None:
        self._loaded: dict[str, Tensor] = {}
        self._loaded_step = 0
        #: By the owner's name and a dot.
        self._watches: dict[str, Watch] | None = None
        #: That of all tensors which were read at the last snapshot.
        self._digest = b""
        self._has_stepped = False
        #: The schedulers that a restart could not tell apart, which may stay as long as they have no state.
        self._twins: list[tuple[object, Watch]] = []

    def load(self, store: Checkpointer, found: Found | None) -> None:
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

    def begin(self, model: nn.Module, schedulers: Sequence[tuple[str, object, Collection[str]]] = ()) -> set[str]:
        """Note how things stand and put back what was loaded, unless that is done. It returns whose they were.

        Each of the `schedulers` comes with a name, and with the attributes that matter.
        """
        if self._watches is not None:
            return set()
        modules = (it for it in unwrapped(model).named_modules() if not isinstance(it[1], DistributedDataParallel))
        # The dot makes the name of a wrapper's inner module that of the wrapper.
        self._watches = {unquote(module_key("", f"{name}.")): Watch(module) for name, module in modules}
        counts = collections.Counter(name for name, *_ in schedulers)
        for name, scheduler, names in schedulers:
            if counts[name] == 1:
                self._watches[f"{name}."] = Watch(scheduler, names)
            else:
                self._twins.append((scheduler, Watch(scheduler, names)))
        saved: dict[str, dict[tuple[str, str], Tensor]] = {}
        for key, tensor in self._loaded.items():
            name, _, how = key.rpartition(":")
            owner, _, attribute = name.rpartition(".")
            saved.setdefault(owner, {})[attribute, how] = tensor
        for owner, tensors in saved.items():
            if watch := self._watches.get(f"{owner}."):
                watch.restore(tensors, self._loaded_step)
        self._loaded = {}
        return set(saved)

    def end_step(self) -> None:
        if self._watches is not None and not self._has_stepped:
            self._has_stepped = True
            self._compare_tensors(self._watches)
            for watch in self._watches.values():
                watch.end_first_step()

    def entry(self) -> dict[str, nn.Module]:
        """What to add to a snapshot's state. A module with a cache in it adds nothing, since a length must fit that."""
        watches = self._watches or {}
        self._compare_tensors(watches)
        if twin := next((owner for owner, watch in self._twins if watch.changes()), None):
            raise two_of_a_kind(twin)
        changes = {owner: tensors for owner, watch in watches.items() if (tensors := watch.changes())}
        for name, watch in watches.items() if changes else ():
            if (holders := changes.keys() & _holders_of(name)) and watch.has_cache():
                changes = {owner: tensors for owner, tensors in changes.items() if owner not in holders}
        kept = {owner + name: it for owner, tensors in changes.items() for name, it in tensors.items()}
        return {KEY: _Buffers(kept)} if kept else {}

    def _compare_tensors(self, watches: dict[str, Watch]) -> None:
        suspects = [(watch, name, it) for watch in watches.values() if watch.tensors for name, it in watch.suspects()]
        if suspects and (digest := checksums.of_tensors(it.detach() for *_, it in suspects)) != self._digest:
            self._digest = digest
            for watch, name, tensor in suspects:
                watch.compare(name, tensor)


class _Buffers(nn.Module):
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return self._tensors


def _holders_of(name: str) -> list[str]:
    """The module itself, and all that it is inside of."""
    return [".", *(name[: at + 1] for at, letter in enumerate(name) if letter == ".")]
