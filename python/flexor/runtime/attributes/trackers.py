"""Notices which numbers and tensors training changes in one object, and puts them back."""

import collections
import itertools
import operator
import struct
import weakref
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...checkpoint import checksums
from ...checkpoint.part import DTYPE_NAMES

#: How a value is put back. An offset is an integer that training has left alone.
_NUMBER = "number"
_OFFSET = "offset"
_FILLED = "filled"
_REPLACED = "replaced"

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
        #: What is kept, and what has changed only once, at a time when a process may be setting itself up.
        self._changed: set[str] = set()
        self._set_up: set[str] = set()
        self._restored: set[str] = set()
        self._has_cache = False
        attributes = self._attributes()
        self._flags = {name: it for name, it in attributes.items() if _is(it, bool)}
        self._note(attributes)
        others = attributes.keys() - self._numbers.keys() - self._flags.keys() - self.tensors.keys()
        self._others = {name: _Trace(attributes[name]) for name in others}
        self._count = len(vars(owner))
        self._hooks = self._count_hooks()

    def restore(self, saved: Mapping[tuple[str, str], Tensor], finished_steps: int) -> None:
        """`saved` has each attribute's value, by its name and by how to put it back."""
        numbers = {name: _number_in(it) for (name, how), it in saved.items() if how == _NUMBER}
        for (name, how), tensor in saved.items():
            present = getattr(self._owner, name, None)
            if how == _NUMBER and (present is None or _is_number(present)):
                vars(self._owner)[name] = numbers[name]
            elif how == _OFFSET and type(present) is int and present == finished_steps:
                # The script starts its scheduler at the resumed step, and a counter brings those steps back too.
                if (offset := _number_in(tensor)) == present or present - offset not in numbers.values():
                    continue
                vars(self._owner)[name] = offset
            elif how == _FILLED and self._has_tensor_like(name, tensor):
                getattr(self._owner, name).detach().copy_(tensor)
            elif how == _REPLACED and self._has_tensor_like(name, tensor):
                setattr(self._owner, name, tensor.to(present))
            else:
                continue
            self._restored.add(name)
        self._changed |= self._restored

    def end_first_step(self) -> None:
        """What a module has changed so far counts only once it changes again."""
        if self._names is None and self._notice_changes():
            self.has_cache()  # Before a new tensor is taken for one that was there.
            self._set_up |= self._changed - self._restored
            self._changed = set(self._restored)
            self._note(self._with_scalars_as_numbers())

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
        """By `<attribute>:<how>`. A module that has set itself up has none, so that it does all of that again."""
        if not self._notice_changes():
            return {}
        attributes = self._with_scalars_as_numbers()
        is_module = self._names is None
        flags = {name: it for name, it in attributes.items() if _is(it, bool)}
        if is_module and (flags != self._flags or self._set_up - self._changed):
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
            changes = itertools.starmap(self._is_other_change, self._attributes().items())
            self._has_cache = self._count_hooks() > self._hooks or any(changes)
        return self._has_cache

    def _note(self, attributes: Mapping[str, Any]) -> None:
        self._numbers = {name: it for name, it in attributes.items() if it is None or _is_number(it)}
        self.tensors = {name: _Initial(it) for name, it in attributes.items() if _can_keep(it) and not it.requires_grad}

    def _notice_changes(self) -> bool:
        """Whether anything has changed that can be kept. `compare` has seen to the tensors."""
        own = vars(self._owner)
        is_as_before = all(map(operator.is_, map(own.get, self._numbers), self._numbers.values()))
        if not is_as_before or len(own) != self._count:
            self._notice_numbers(self._with_scalars_as_numbers())
        return bool(self._changed)

    def _notice_numbers(self, attributes: Mapping[str, Any]) -> None:
        for name, item in attributes.items():
            if not _is_number(item) or name in self._changed:
                continue
            initial = self._numbers.get(name, getattr(type(self._owner), name, None))
            if initial is None and _is(item, int):
                self._numbers[name] = item  # It may be the process's own, such as its rank, until it changes again.
                self._set_up.add(name)
            elif not _is_number(initial) or item != initial:
                self._changed.add(name)

    def _with_scalars_as_numbers(self) -> dict[str, Any]:
        return {name: it.item() if self._is_scalar(name, it) else it for name, it in self._attributes().items()}

    def _has_tensor_like(self, name: str, tensor: Tensor) -> bool:
        return name in self.tensors and self.tensors[name].kind[0] == tensor.shape

    def _count_hooks(self) -> int:
        """The script's own on a module and its parameters. Those of Flexor and PyTorch come with each start."""
        if not isinstance(self._owner, nn.Module) or self._names is not None:
            return 0
        own = vars(self._owner)
        tables = [own.get(name) for name in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")]
        tables += [getattr(each, "_backward_hooks", None) for each in self._owner._parameters.values()]
        hooks = (getattr(hook, "func", hook) for table in tables if table for hook in table.values())
        return sum(not str(getattr(hook, "__module__", "")).startswith(("flexor.", "torch.")) for hook in hooks)

    def _is_scalar(self, name: str, item: Any) -> bool:
        """Whether a tensor has taken a number's place, as `max` or `+=` makes it do."""
        return self._numbers.get(name) is not None and _can_keep(item) and item.ndim == 0

    def _is_other_change(self, name: str, item: Any) -> bool:
        if name in self.tensors:
            return not self.tensors[name].fits(item)
        is_output = _is(item, Tensor) and item.requires_grad  # Or a weight that each pass works out.
        if is_output or self._is_scalar(name, item):
            return False
        if name in self._others:
            return not self._others[name].fits(item)
        return not (item is None or _is(item, bool) or _is_number(item))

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
        self._tensors = [weakref.ref(each) for each in parts if _is(each, Tensor) and not each.requires_grad]

    def fits(self, item: object) -> bool:
        is_alive = all(each() is not None for each in self._tensors)
        return is_alive and list(map(_mark_of, _parts_of(item, _DEPTH))) == self._marks


def _parts_of(item: Any, depth: int) -> Iterator[Any]:
    yield item
    if not _is(item, Tensor | nn.Module) and not callable(item) and type(item).__dictoffset__:
        item = item if _is(item, dict | list | tuple) else vars(item)
    if depth and _is(item, dict | list | tuple | collections.deque):
        for part in itertools.islice(dict.values(item) if _is(item, dict) else item, _ITEMS):
            yield from _parts_of(part, depth - 1)


def _mark_of(item: Any) -> object:
    if _is(item, Tensor):
        return None if item.requires_grad else (id(item), _version_of(item))
    if type(item).__name__ == "ndarray" and item.nbytes <= _ALWAYS_READ_BYTES:
        return zlib.crc32(item.tobytes())
    if _is(item, dict | list | tuple | set | collections.deque):
        return len(item)
    return repr(item) if _is(item, int | float | str) else id(item)


def _is(item: object, kind: Any) -> bool:
    """`isinstance` would ask a proxy or a mock, which may raise or pretend."""
    return issubclass(type(item), kind)


def _is_number(item: object) -> bool:
    return _is(item, float) or (type(item) is int and abs(item) < 1 << 63)


def _tensor_of(number: float) -> Tensor:
    """Whether it is a float, and its bits. The dtype must be the same on ranks that have an int and a float."""
    is_float = isinstance(number, float)
    bits = struct.unpack("q", struct.pack("d", number))[0] if is_float else number
    return torch.tensor([is_float, bits], dtype=torch.int64, device="cpu")


def _number_in(tensor: Tensor) -> float:
    return tensor[1:].view(torch.float64 if tensor[0] else torch.int64).item()


def _can_keep(item: Any) -> bool:
    return is_plain_tensor(item) and item.nbytes <= _MOST_BYTES


def is_plain_tensor(item: Any) -> bool:
    """FSDP frees the storage under a view of a parameter, and what escapes from `torch.func` has none."""
    if type(item) is not Tensor or item.is_meta or item.is_nested or item.layout != torch.strided or item.has_names():
        return False
    try:
        return item.dtype in DTYPE_NAMES and 0 < item.nbytes <= item.untyped_storage().nbytes()
    except NotImplementedError:
        return False


def _version_of(tensor: Tensor) -> int:
    return 0 if is_lazy(tensor) or tensor.is_inference() else tensor._version
