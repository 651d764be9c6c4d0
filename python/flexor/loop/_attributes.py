"""Keeps what training changes in a model beside its `state_dict`: counters, temperatures and unsaved buffers."""

import operator
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any
from urllib.parse import unquote

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..checkpoint import Checkpointer, checksums
from ..checkpoint.checkpointer import Found
from ..checkpoint.part import DTYPE_NAMES
from ..checkpoint.state import module_key, unwrapped

#: Their entry in a checkpoint. A tensor's name there is `<module>.<attribute>:<how to restore it>`.
KEY = "loop's attributes"
_NUMBER, _FILLED, _REPLACED = "number", "filled", "replaced"

#: A larger tensor is not kept.
_MOST_BYTES = 64 << 20
#: A smaller one is read at each snapshot, since a write to `.data` leaves no other trace.
_ALWAYS_READ_BYTES = 256 << 10
_OF_PYTORCH = frozenset(vars(nn.Module()))


class Attributes:
    """They are saved as buffers: a rank gets its own back, and at another size the first rank's."""

    def __init__(self) -> None:
        self._loaded: dict[str, Tensor] = {}
        self._watches: dict[str, _Watch] | None = None
        #: That of all tensors which were read at the last snapshot.
        self._digest = b""

    def load(self, store: Checkpointer, found: Found | None) -> None:
        """It is collective."""
        if found is None:
            return
        keys = [key for key in (*found.contents.tensors, *found.contents.aliases) if key.startswith(f"{KEY}/")]
        saved = {key: it for key in keys if (it := found.contents.tensor(key))}
        targets = {key: torch.empty(it.whole, dtype=it.dtype, device="cpu") for key, it in saved.items()}
        if targets:
            store.read(lambda _: list(targets.items()), step=found.step)
        self._loaded = {unquote(key.partition("/")[2]): tensor for key, tensor in targets.items()}

    def begin(self, model: nn.Module, others: Iterable[tuple[str, object, Collection[str]]] = ()) -> set[str]:
        """Note how things stand and put back what was loaded, unless that is done. It returns whose they were.

        `others` are more objects to watch, each with a name and the attributes that matter.
        """
        if self._watches is not None:
            return set()
        modules = (it for it in unwrapped(model).named_modules() if not isinstance(it[1], DistributedDataParallel))
        # The dot makes the name of a wrapper's inner module that of the wrapper.
        self._watches = {unquote(module_key("", f"{name}.")): _Watch(module) for name, module in modules}
        self._watches |= {f"{name}.": _Watch(owner, names) for name, owner, names in others}
        restored = set()
        for key, tensor in self._loaded.items():
            name, _, how = key.rpartition(":")
            owner, _, attribute = name.rpartition(".")
            if watch := self._watches.get(f"{owner}."):
                watch.restore(attribute, how, tensor)
                restored.add(owner)
        self._loaded = {}
        return restored

    def entry(self) -> dict[str, nn.Module]:
        """What to add to a snapshot's state."""
        watches = self._watches or {}
        suspects = [(watch, name, it) for watch in watches.values() if watch.tensors for name, it in watch.suspects()]
        if suspects and (digest := checksums.of_tensors(it.detach() for *_, it in suspects)) != self._digest:
            self._digest = digest
            for watch, name, tensor in suspects:
                watch.compare(name, tensor)
        kept = {owner + name: it for owner, watch in watches.items() for name, it in watch.changes().items()}
        return {KEY: _Buffers(kept)} if kept else {}


class _Buffers(nn.Module):
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return self._tensors


class _Initial:
    """How a tensor began."""

    def __init__(self, tensor: Tensor) -> None:
        self.reference = weakref.ref(tensor)
        self.version = _version_of(tensor)
        self.kind = tensor.shape, tensor.dtype, tensor.device
        self.digest = checksums.of_tensors([tensor.detach()])

    def fits(self, item: object) -> bool:
        return _can_keep(item) and isinstance(item, Tensor) and (item.shape, item.dtype, item.device) == self.kind


class _Watch:
    """One object's numbers, and its tensors that keep their shape.

    A module that has also changed anything else keeps none: it is taken for a cache, whose length fits its contents.
    """

    def __init__(self, owner: object, names: Collection[str] | None = None) -> None:
        self._owner = owner
        self._names = names
        attributes = self._attributes()
        self._numbers = {name: it for name, it in attributes.items() if it is None or _is_number(it)}
        self.tensors = {name: _Initial(it) for name, it in attributes.items() if _can_keep(it) and not it.requires_grad}
        others = attributes.keys() - self._numbers.keys() - self.tensors.keys()
        self._others = {name: _trace_of(attributes[name]) for name in others}
        self._count = len(vars(owner))
        self._changed: set[str] = set()

    def restore(self, name: str, how: str, tensor: Tensor) -> None:
        present = getattr(self._owner, name, None)
        if how == _NUMBER:
            if present is None or _is_number(present):
                vars(self._owner)[name] = tensor.item()
                self._changed.add(name)
        elif isinstance(present, Tensor) and name in self.tensors and present.shape == tensor.shape:
            if how == _FILLED:
                present.detach().copy_(tensor)
            else:
                setattr(self._owner, name, tensor.to(present))
            self._changed.add(name)

    def suspects(self) -> Iterable[tuple[str, Tensor]]:
        """The tensors that may have changed for the first time. DDP's broadcast writes to all buffers."""
        for name in self.tensors.keys() - self._changed:
            initial = self.tensors[name]
            tensor: Any = getattr(self._owner, name, None)
            if not initial.fits(tensor):
                continue
            is_untouched = _version_of(tensor) == initial.version and tensor is initial.reference()
            if not is_untouched or tensor.nbytes <= _ALWAYS_READ_BYTES:
                yield name, tensor

    def compare(self, name: str, tensor: Tensor) -> None:
        if checksums.of_tensors([tensor.detach()]) != self.tensors[name].digest:
            self._changed.add(name)

    def changes(self) -> dict[str, Tensor]:
        own = vars(self._owner)
        is_as_before = all(map(operator.is_, map(own.get, self._numbers), self._numbers.values()))
        if not self._changed and is_as_before and len(own) == self._count:
            return {}
        attributes = self._attributes()
        self._notice_numbers(attributes)
        is_module = self._names is None
        if self._changed and is_module and any(self._is_other_change(name, it) for name, it in attributes.items()):
            return {}
        kept = {}
        for name in sorted(self._changed):
            if _is_number(item := attributes.get(name)):
                dtype = torch.int64 if isinstance(item, int) else torch.float64
                kept[f"{name}:{_NUMBER}"] = torch.tensor(item, dtype=dtype, device="cpu")
            elif isinstance(item, Tensor) and name in self.tensors:
                kept[f"{name}:{_FILLED if item is self.tensors[name].reference() else _REPLACED}"] = item.detach()
        return kept

    def _notice_numbers(self, attributes: Mapping[str, Any]) -> None:
        for name, item in attributes.items():
            if not _is_number(item) or name in self._changed:
                continue
            initial = self._numbers.get(name, getattr(type(self._owner), name, None))
            if initial is None and isinstance(item, int):
                self._numbers[name] = item  # It may be the process's own, such as its rank, until it changes again.
            elif not _is_number(initial) or item != initial:
                self._changed.add(name)

    def _is_other_change(self, name: str, item: object) -> bool:
        if name in self.tensors:
            return not self.tensors[name].fits(item)
        is_output = isinstance(item, Tensor) and item.requires_grad
        if is_output or isinstance(item, bool) or (name not in self._others and (item is None or _is_number(item))):
            return False
        return self._others.get(name) != _trace_of(item)

    def _attributes(self) -> dict[str, Any]:
        own = vars(self._owner)
        if self._names is not None:
            return {name: own[name] for name in self._names if name in own}
        buffers = {name: own["_buffers"].get(name) for name in own["_non_persistent_buffers_set"]}
        return {name: it for name, it in own.items() if name not in _OF_PYTORCH} | buffers


def _is_number(item: object) -> bool:
    return isinstance(item, float) or (type(item) is int and abs(item) < 1 << 63)


def _can_keep(item: Any) -> bool:
    """FSDP frees the storage under a view of a parameter."""
    if type(item) is not Tensor or item.is_meta or item.is_nested or item.layout != torch.strided:
        return False
    return item.dtype in DTYPE_NAMES and 0 < item.nbytes <= min(_MOST_BYTES, item.untyped_storage().nbytes())


def _trace_of(item: object) -> tuple[int, int]:
    """It holds no reference, which would keep a replaced object alive."""
    return id(item), len(item) if isinstance(item, list | dict | set) else 0


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
