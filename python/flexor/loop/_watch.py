"""Notices which numbers and tensors training changes in one object, and puts them back."""

import collections
import itertools
import operator
import struct
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint import checksums
from ..checkpoint.part import DTYPE_NAMES

#: How a value is put back. An offset is an integer that training has left alone.
_NUMBER, _OFFSET, _FILLED, _REPLACED = "number", "offset", "filled", "replaced"

#: A larger tensor is not kept.
_MOST_BYTES = 64 << 20
#: A smaller one is read at each snapshot, since a write to `.data` leaves no other trace.
_ALWAYS_READ_BYTES = 256 << 10
#: How deep a look into a container goes, and how many of its items it takes.
_DEPTH = 2
_ITEMS = 16
_OF_PYTORCH = frozenset(vars(nn.Module()))


class Watch:
    """A module's numbers and its tensors that keep their shape, or those with the `names` in a scheduler."""

    def __init__(self, owner: object, names: Collection[str] | None = None) -> None:
        self._owner = owner
        self._names = names
        attributes = self._attributes()
        self._numbers = {name: it for name, it in attributes.items() if it is None or _is_number(it)}
        self._flags = {name: it for name, it in attributes.items() if isinstance(it, bool)}
        self.tensors = {name: _Initial(it) for name, it in attributes.items() if _can_keep(it) and not it.requires_grad}
        others = attributes.keys() - self._numbers.keys() - self._flags.keys() - self.tensors.keys()
        self._others = {name: _Trace(attributes[name]) for name in others}
        self._count = len(vars(owner))
        self._changed: set[str] = set()
        self._has_cache = False

    def restore(self, name: str, how: str, tensor: Tensor, finished_steps: int) -> None:
        present = getattr(self._owner, name, None)
        if how in (_FILLED, _REPLACED):
            if not (isinstance(present, Tensor) and name in self.tensors and present.shape == tensor.shape):
                return
            if how == _FILLED:
                present.detach().copy_(tensor)
            else:
                setattr(self._owner, name, tensor.to(present))
        # A scheduler that the script starts at the resumed step would count those steps twice.
        elif (present is None or _is_number(present)) and (how == _NUMBER or present == finished_steps):
            vars(self._owner)[name] = number = _number_in(tensor)
            if how == _OFFSET and number == present:
                return
        else:
            return
        self._changed.add(name)

    def suspects(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors that may have changed for the first time. DDP's broadcast writes to all buffers."""
        for name, initial in self.tensors.items():
            tensor: Any = getattr(self._owner, name, None)
            if name in self._changed or not initial.fits(tensor):
                continue
            is_untouched = _version_of(tensor) == initial.version and tensor is initial.reference()
            if not is_untouched or tensor.nbytes <= _ALWAYS_READ_BYTES:
                yield name, tensor

    def compare(self, name: str, tensor: Tensor) -> None:
        if checksums.of_tensors([tensor.detach()]) != self.tensors[name].digest:
            self._changed.add(name)

    def changes(self) -> dict[str, Tensor]:
        """By `<attribute>:<how>`. A module that has changed a flag has none, since its set-up will run again."""
        own = vars(self._owner)
        is_as_before = all(map(operator.is_, map(own.get, self._numbers), self._numbers.values()))
        if not self._changed and is_as_before and len(own) == self._count:
            return {}
        attributes = {name: it.item() if self._is_scalar(name, it) else it for name, it in self._attributes().items()}
        self._notice_numbers(attributes)
        is_module = self._names is None
        flags = {name: it for name, it in attributes.items() if isinstance(it, bool)}
        if not self._changed or (is_module and flags != self._flags):
            return {}
        kept = {}
        for name, item in attributes.items():
            if name not in self._changed:
                if type(item) is int and _is_number(item) and not is_module:
                    kept[f"{name}:{_OFFSET}"] = _tensor_of(item)
            elif _is_number(item):
                kept[f"{name}:{_NUMBER}"] = _tensor_of(item)
            elif name in self.tensors and self.tensors[name].fits(item):
                kept[f"{name}:{_FILLED if item is self.tensors[name].reference() else _REPLACED}"] = item.detach()
        return dict(sorted(kept.items()))

    def has_cache(self) -> bool:
        """Whether a module has ever been seen to change what cannot be kept."""
        if not self._has_cache and self._names is None:
            self._has_cache = any(itertools.starmap(self._is_other_change, self._attributes().items()))
        return self._has_cache

    def _notice_numbers(self, attributes: Mapping[str, Any]) -> None:
        for name, item in attributes.items():
            if not _is_number(item) or name in self._changed:
                continue
            initial = self._numbers.get(name, getattr(type(self._owner), name, None))
            if initial is None and isinstance(item, int):
                self._numbers[name] = item  # It may be the process's own, such as its rank, until it changes again.
            elif not _is_number(initial) or item != initial:
                self._changed.add(name)

    def _is_scalar(self, name: str, item: Any) -> bool:
        """Whether a tensor has taken a number's place, as `max` or `+=` makes it do."""
        return self._numbers.get(name) is not None and _can_keep(item) and item.ndim == 0

    def _is_other_change(self, name: str, item: object) -> bool:
        if name in self.tensors:
            return not self.tensors[name].fits(item)
        is_output = isinstance(item, Tensor) and item.requires_grad  # Or a weight that each pass works out.
        if is_output or self._is_scalar(name, item):
            return False
        if name in self._others:
            return not self._others[name].fits(item)
        return not (item is None or isinstance(item, bool) or _is_number(item))

    def _attributes(self) -> dict[str, Any]:
        own = vars(self._owner)
        if self._names is not None:
            return {name: own[name] for name in self._names if name in own}
        buffers = {name: own["_buffers"].get(name) for name in own["_non_persistent_buffers_set"]}
        return {name: it for name, it in own.items() if name not in _OF_PYTORCH} | buffers


class _Initial:
    """How a tensor began."""

    def __init__(self, tensor: Tensor) -> None:
        self.reference = weakref.ref(tensor)
        self.version = _version_of(tensor)
        self.kind = tensor.shape, tensor.dtype, tensor.device
        self.digest = checksums.of_tensors([tensor.detach()])

    def fits(self, item: Any) -> bool:
        return _can_keep(item) and (item.shape, item.dtype, item.device) == self.kind


class _Trace:
    """How anything else began. It keeps nothing alive that the script replaces."""

    def __init__(self, item: object) -> None:
        parts = list(_parts_of(item, _DEPTH))
        self._marks = list(map(_mark_of, parts))
        #: While they live, no other tensor has their `id`.
        self._tensors = [weakref.ref(each) for each in parts if isinstance(each, Tensor) and not each.requires_grad]

    def fits(self, item: object) -> bool:
        is_alive = all(each() is not None for each in self._tensors)
        return is_alive and list(map(_mark_of, _parts_of(item, _DEPTH))) == self._marks


def _parts_of(item: object, depth: int) -> Iterator[object]:
    yield item
    if depth and isinstance(item, dict | list | tuple | collections.deque):
        for part in itertools.islice(item.values() if isinstance(item, dict) else item, _ITEMS):
            yield from _parts_of(part, depth - 1)


def _mark_of(item: object) -> object:
    if isinstance(item, Tensor):
        return None if item.requires_grad else (id(item), _version_of(item))
    if isinstance(item, dict | list | tuple | set | collections.deque):
        return len(item)
    return repr(item) if isinstance(item, int | float | str) else id(item)


def _is_number(item: object) -> bool:
    return isinstance(item, float) or (type(item) is int and abs(item) < 1 << 63)


def _tensor_of(number: float) -> Tensor:
    """Whether it is a float, and its bits. The dtype must be the same on ranks that have an int and a float."""
    is_float = isinstance(number, float)
    bits = struct.unpack("q", struct.pack("d", number))[0] if is_float else number
    return torch.tensor([is_float, bits], dtype=torch.int64, device="cpu")


def _number_in(tensor: Tensor) -> float:
    return tensor[1:].view(torch.float64 if tensor[0] else torch.int64).item()


def _can_keep(item: Any) -> bool:
    """FSDP frees the storage under a view of a parameter."""
    if type(item) is not Tensor or item.is_meta or item.is_nested or item.layout != torch.strided:
        return False
    return item.dtype in DTYPE_NAMES and 0 < item.nbytes <= min(_MOST_BYTES, item.untyped_storage().nbytes())


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
