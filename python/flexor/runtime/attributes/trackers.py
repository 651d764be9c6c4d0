"""Tracks which numbers and tensors training changes in a module or a scheduler, and restores them."""

import abc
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

from ...checkpoint import checksums
from .mutation import is_plain_tensor, version_of

# How a saved value is restored. Checkpoints hold these words.
_NUMBER = "number"
#: An integer of a scheduler's that training has not changed, such as the step at which the script started it.
_OFFSET = "offset"
_FLAG = "flag"
_FILLED = "filled"
_REPLACED = "replaced"

#: A larger tensor is not saved.
_MAX_BYTES = 64 << 20
#: A smaller tensor is read at each snapshot, since a write to `.data` does not raise its version.
_ALWAYS_READ_BYTES = 256 << 10
#: How deep a container is inspected, and how many of its items are.
_DEPTH = 2
_ITEMS = 16
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class Tracker(abc.ABC):
    """Tracks one object's numbers, and its tensors that keep their shape. A subclass says which attributes count."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        #: The attributes to save.
        self._changed: set[str] = set()
        #: Those that have changed only once, at a time when a process may be setting itself up.
        self._set_up: set[str] = set()
        self._restored: set[str] = set()
        #: The tensors that were replaced before the present baseline was taken.
        self._replaced: set[str] = set()
        self._take_baseline(self._attributes())
        self._attribute_count = len(vars(owner))

    def restore(self, saved: Mapping[tuple[str, str], Tensor], finished_steps: int) -> None:
        """`saved` has each attribute's value, by its name and by how to restore it."""
        numbers = {name: _number_in(it) for (name, how), it in saved.items() if how == _NUMBER}
        for (name, how), tensor in saved.items():
            present = getattr(self._owner, name, None)
            if how == _NUMBER and (present is None or _is_number(present)):
                vars(self._owner)[name] = numbers[name]
            elif how == _FLAG:
                vars(self._owner)[name] = bool(_number_in(tensor))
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

    def tensors_to_compare(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors that may have changed for the first time. A new version is no proof: DDP writes all buffers."""
        for name, baseline in self.tensors.items():
            tensor: Any = getattr(self._owner, name, None)
            if name in self._changed or not baseline.fits(tensor):
                continue
            is_untouched = version_of(tensor) == baseline.version and tensor is baseline.reference()
            if not is_untouched or tensor.nbytes <= _ALWAYS_READ_BYTES:
                yield name, tensor

    def compare(self, name: str, tensor: Tensor) -> None:
        if checksums.of_tensors([tensor.detach()]) != self.tensors[name].digest:
            self._changed.add(name)

    def changes(self) -> dict[str, Tensor]:
        """What to save, by `<attribute>:<how to restore it>`. Call `compare` first."""
        if not self._detect_changes():
            return {}
        return dict(sorted(self._to_save(self._with_scalars_as_numbers()).items()))

    @abc.abstractmethod
    def _attributes(self) -> dict[str, Any]:
        """The tracked attributes, as they are now."""

    def _to_save(self, attributes: Mapping[str, Any]) -> dict[str, Tensor]:
        saved = {}
        for name in attributes.keys() & self._changed:
            item = attributes[name]
            if _is_number(item):
                saved[f"{name}:{_NUMBER}"] = _tensor_of(item)
            elif name in self.tensors and self.tensors[name].fits(item):
                saved[f"{name}:{_REPLACED if self._is_replaced(name, item) else _FILLED}"] = item.detach()
        return saved

    def _is_replaced(self, name: str, item: Any) -> bool:
        """Such a tensor must not be restored into the initial one, which another attribute may share."""
        return name in self._replaced or item is not self.tensors[name].reference()

    def _may_be_set_up(self, initial: Any, item: Any) -> bool:
        """Whether a number's first change says nothing about training."""
        return False

    def _take_baseline(self, attributes: Mapping[str, Any]) -> None:
        self._numbers = {name: it for name, it in attributes.items() if it is None or _is_number(it)}
        self.tensors = {
            name: _TensorBaseline(it) for name, it in attributes.items() if _can_keep(it) and not it.requires_grad
        }

    def _detect_changes(self) -> bool:
        """Find the numbers that have changed, and return whether there is anything to save."""
        own = vars(self._owner)
        is_as_before = all(map(operator.is_, map(own.get, self._numbers), self._numbers.values()))
        if not is_as_before or len(own) != self._attribute_count:
            self._compare_numbers(self._with_scalars_as_numbers())
        return bool(self._changed)

    def _compare_numbers(self, attributes: Mapping[str, Any]) -> None:
        for name, item in attributes.items():
            if not _is_number(item) or name in self._changed:
                continue
            initial = self._numbers.get(name, getattr(type(self._owner), name, None))
            if self._may_be_set_up(initial, item):
                self._numbers[name] = item
                self._set_up.add(name)
            elif not _is_number(initial) or item != initial:
                self._changed.add(name)

    def _with_scalars_as_numbers(self) -> dict[str, Any]:
        return {name: it.item() if self._is_scalar(name, it) else it for name, it in self._attributes().items()}

    def _has_tensor_like(self, name: str, tensor: Tensor) -> bool:
        return name in self.tensors and self.tensors[name].kind[0] == tensor.shape

    def _is_scalar(self, name: str, item: Any) -> bool:
        """Whether a tensor has replaced a number, as happens with `max` or `+=`."""
        return self._numbers.get(name) is not None and _can_keep(item) and item.ndim == 0


class SchedulerTracker(Tracker):
    """Tracks the attributes with the given `names` in a scheduler whose `state_dict`, if any, leaves them out."""

    def __init__(self, scheduler: object, names: Collection[str]) -> None:
        self._names = names
        super().__init__(scheduler)
        self._flags = _flags_in(self._attributes())

    def changes(self) -> dict[str, Tensor]:
        flags = _flags_in(self._attributes()).items()
        flipped = {f"{name}:{_FLAG}": _tensor_of(int(it)) for name, it in flags if self._flags.get(name) is not it}
        return dict(sorted((super().changes() | flipped).items()))

    def _attributes(self) -> dict[str, Any]:
        own = vars(self._owner)
        return {name: own[name] for name in self._names if name in own}

    def _to_save(self, attributes: Mapping[str, Any]) -> dict[str, Tensor]:
        unchanged = {name: it for name, it in attributes.items() if name not in self._changed}
        offsets = {
            f"{name}:{_OFFSET}": _tensor_of(it) for name, it in unchanged.items() if type(it) is int and _is_number(it)
        }
        return super()._to_save(attributes) | offsets


class ModuleTracker(Tracker):
    """Tracks a module's own attributes and its non-persistent buffers.

    A module that has set itself up saves nothing, so that it does all of its set-up again after a restart.
    """

    _owner: nn.Module

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        attributes = self._attributes()
        self._flags = _flags_in(attributes)
        others = attributes.keys() - self._numbers.keys() - self._flags.keys() - self.tensors.keys()
        self._others = {name: _ObjectBaseline(attributes[name]) for name in others}
        self._hooks = self._count_hooks()
        self._has_cache = False
        #: The attributes in which the module stores its output, or a weight that each pass computes.
        self._outputs: set[str] = set()

    def end_first_step(self) -> None:
        """What has changed so far may be set-up, and counts only if it changes again."""
        self.record_outputs()
        if self._detect_changes():
            self.has_cache()  # It must see a new tensor before that becomes part of the baseline.
            self._set_up |= self._changed - self._restored
            self._changed = set(self._restored)
            self._replaced = {
                name for name in self.tensors if self._is_replaced(name, getattr(self._owner, name, None))
            }
            self._take_baseline(self._with_scalars_as_numbers())

    def has_cache(self) -> bool:
        """Whether the module has ever been seen to get a hook, or to change something that cannot be saved."""
        if not self._has_cache:
            self.record_outputs()
            changes = itertools.starmap(self._is_other_change, self._attributes().items())
            self._has_cache = self._count_hooks() > self._hooks or any(changes)
        return self._has_cache

    def _attributes(self) -> dict[str, Any]:
        own = vars(self._owner)
        buffers = {name: own["_buffers"].get(name) for name in own["_non_persistent_buffers_set"]}
        return {name: it for name, it in own.items() if name not in _MODULE_ATTRIBUTES} | buffers

    def _to_save(self, attributes: Mapping[str, Any]) -> dict[str, Tensor]:
        has_set_itself_up = _flags_in(attributes) != self._flags or self._set_up - self._changed
        return {} if has_set_itself_up else super()._to_save(attributes)

    def _may_be_set_up(self, initial: Any, item: Any) -> bool:
        """An integer in place of None may be the process's own, such as its rank, until it changes again."""
        return initial is None and _is(item, int)

    def record_outputs(self) -> None:
        """Remember the attributes that hold outputs.

        After a validation pass they would look like a cache: no gradient.
        """
        self._outputs.update(name for name, it in self._attributes().items() if _is(it, Tensor) and it.requires_grad)

    def _count_hooks(self) -> int:
        """The script's own hooks on the module and its parameters. Those of Flexor and PyTorch come with each start."""
        own = vars(self._owner)
        tables = [own.get(name) for name in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")]
        tables += [getattr(each, "_backward_hooks", None) for each in self._owner._parameters.values()]
        hooks = (getattr(hook, "func", hook) for table in tables if table for hook in table.values())
        return sum(not str(getattr(hook, "__module__", "")).startswith(("flexor.", "torch.")) for hook in hooks)

    def _is_other_change(self, name: str, item: Any) -> bool:
        if name in self._outputs or self._is_scalar(name, item):
            return False
        if name in self.tensors:
            return not self.tensors[name].fits(item)
        if name in self._others:
            return not self._others[name].fits(item)
        return not (item is None or _is(item, bool) or _is_number(item))


class _TensorBaseline:
    """What a tensor was when tracking began."""

    def __init__(self, tensor: Tensor) -> None:
        self.reference = weakref.ref(tensor)
        self.version = version_of(tensor)
        self.kind = tensor.shape, tensor.dtype, tensor.device
        self.digest = checksums.of_tensors([tensor.detach()])

    def fits(self, item: Any) -> bool:
        return _can_keep(item) and (item.shape, item.dtype, item.device) == self.kind


class _ObjectBaseline:
    """What any other attribute was when tracking began. It keeps nothing alive that the script replaces."""

    def __init__(self, item: object) -> None:
        parts = list(_parts_of(item, _DEPTH))
        self._stamps = list(map(_stamp_of, parts))
        #: While they live, no other tensor has their `id`.
        self._tensors = [weakref.ref(each) for each in parts if _is(each, Tensor) and not each.requires_grad]

    def fits(self, item: object) -> bool:
        is_alive = all(each() is not None for each in self._tensors)
        return is_alive and list(map(_stamp_of, _parts_of(item, _DEPTH))) == self._stamps


def _flags_in(attributes: Mapping[str, Any]) -> dict[str, bool]:
    return {name: it for name, it in attributes.items() if _is(it, bool)}


def _parts_of(item: Any, depth: int) -> Iterator[Any]:
    yield item
    if not _is(item, Tensor | nn.Module) and not callable(item) and type(item).__dictoffset__:
        item = item if _is(item, dict | list | tuple) else vars(item)
    if depth and _is(item, dict | list | tuple | collections.deque):
        for part in itertools.islice(dict.values(item) if _is(item, dict) else item, _ITEMS):
            yield from _parts_of(part, depth - 1)


def _stamp_of(item: Any) -> object:
    if _is(item, Tensor):
        return None if item.requires_grad else (id(item), version_of(item))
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
    """Encode a number as [is a float, its bits]. One rank may have an int and another a float, in the same dtype."""
    is_float = isinstance(number, float)
    bits = struct.unpack("q", struct.pack("d", number))[0] if is_float else number
    return torch.tensor([is_float, bits], dtype=torch.int64, device="cpu")


def _number_in(tensor: Tensor) -> float:
    return tensor[1:].view(torch.float64 if tensor[0] else torch.int64).item()


def _can_keep(item: Any) -> bool:
    return is_plain_tensor(item) and item.nbytes <= _MAX_BYTES
