"""Plain values as JSON. Reading them runs no code, so only the types named here can be stored."""

import base64
import collections
import copy
import enum
import importlib
import math
import pathlib
import sys
from collections.abc import Callable
from typing import Any, TypeGuard

import torch

from .errors import CheckpointError

_FACTORIES: dict[str, type] = {it.__name__: it for it in (int, float, list, set, dict)}
#: Types that JSON lacks are written as {"<tag>": <content>}, and so is every dict.
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "dict": lambda pairs: {decode(key): decode(value) for key, value in pairs},
    "ordered": lambda pairs: collections.OrderedDict(_DECODERS["dict"](pairs)),
    "counter": lambda pairs: collections.Counter(_DECODERS["dict"](pairs)),
    "default": lambda content: collections.defaultdict(_FACTORIES[content[0]], _DECODERS["dict"](content[1])),
    "tuple": lambda items: tuple(map(decode, items)),
    "set": lambda items: set(map(decode, items)),
    "frozenset": lambda items: frozenset(map(decode, items)),
    "deque": lambda content: collections.deque(map(decode, content[0]), content[1]),
    "float": float,
    "complex": lambda parts: complex(*map(decode, parts)),
    "bytes": base64.b64decode,
    "path": pathlib.Path,
    "device": torch.device,
    "size": torch.Size,
    "dtype": lambda name: {str(it): it for it in vars(torch).values() if isinstance(it, torch.dtype)}[name],
    "array": lambda content: _array(*content),
    "scalar": lambda content: _array(*content)[()],
    "masked": lambda parts: importlib.import_module("numpy.ma").masked_array(*map(decode, parts)),
}


def encode(value: Any, key: str) -> Any:
    """`value` in JSON's types. `key` is for the error."""
    numpy = sys.modules.get("numpy")
    if (masked := sys.modules.get("numpy.ma")) and isinstance(value, masked.MaskedArray):
        return {"masked": [encode(part, key) for part in (value.data, masked.getmaskarray(value))]}
    if numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and value.dtype.kind in "biufcSU":
        array = numpy.asanyarray(value)  # An empty string scalar has a dtype of size 0, which could not be read back.
        content = [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]
        return {"array" if isinstance(value, numpy.ndarray) else "scalar": content}
    match value:
        case float() if not math.isfinite(value):
            return {"float": repr(value)}
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [encode(item, key) for item in value]
        case collections.defaultdict(default_factory=type() as factory) if factory in _FACTORIES.values():
            return {"default": [factory.__name__, encode(dict(value), key)["dict"]]}
        case dict() if getattr(value, "default_factory", None) is None:
            kinds = {collections.Counter: "counter", collections.OrderedDict: "ordered"}
            return {kinds.get(type(value), "dict"): [[encode(it, key) for it in pair] for pair in value.items()]}
        case torch.Size():
            return {"size": list(value)}
        case tuple():
            return {"tuple": [encode(item, key) for item in value]}
        case set() | frozenset():
            items = sorted((encode(item, key) for item in value), key=repr)  # Set order varies between processes.
            return {"set" if isinstance(value, set) else "frozenset": items}
        case collections.deque():
            return {"deque": [[encode(item, key) for item in value], value.maxlen]}
        case complex():
            return {"complex": [encode(value.real, key), encode(value.imag, key)]}
        case bytes():
            return {"bytes": base64.b64encode(value).decode()}
        case pathlib.PurePath():
            return {"path": str(value)}
        case torch.device():
            return {"device": str(value)}
        case torch.dtype():
            return {"dtype": str(value)}
    raise CheckpointError(
        f"cannot save {key}, which holds a {type(value).__qualname__}: checkpoints hold no pickles. "
        "Turn it into tensors and plain values, or give it state_dict() and load_state_dict()"
    )


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if isinstance(value, dict):
        [(tag, content)] = value.items()
        if tag not in _DECODERS:
            raise CheckpointError(f"the checkpoint holds a value of the unknown kind {tag!r}: upgrade Flexor")
        return _DECODERS[tag](content)
    return value


def retyped(loaded: Any, template: Any) -> Any:
    """Give `loaded` the class of `template`, if that is a named tuple, an enum or a subclass of dict.

    Snapshots do not store class names.
    """
    if type(loaded) is tuple and len(getattr(template, "_fields", ())) == len(loaded) > 0:
        return template._make(loaded)
    if isinstance(template, enum.Enum):
        return next((member for member in type(template) if member == loaded), loaded)
    if type(loaded) is dict and isinstance(template, dict) and type(template) is not dict:
        container = copy.copy(template)
        container.clear()
        for name, value in loaded.items():
            container[name] = value
        return container
    return loaded


def retyped_throughout(loaded: Any, template: Any) -> Any:
    if isinstance(loaded, dict) and isinstance(template, dict):
        for name in loaded.keys() & template.keys():
            loaded[name] = retyped_throughout(loaded[name], template[name])
    elif type(loaded) in (list, tuple) and isinstance(template, (list, tuple)):
        loaded = type(loaded)([*map(retyped_throughout, loaded, template), *loaded[len(template) :]])
    return retyped(loaded, template)


def lists_keys(encoded: Any) -> TypeGuard[dict[str, Any]]:
    """Whether it stands for a container whose entries are saved under keys of their own."""
    return isinstance(encoded, dict) and "keys" in encoded


def is_dict_to_join(encoded: Any) -> bool:
    """Whether it is a dict whose entries other ranks may add to: one with tensors, or an empty one."""
    return encoded["of"] == "dict" if lists_keys(encoded) else encoded in ({"dict": []}, {"ordered": []})


def _array(dtype: str, shape: list[int], data: str) -> Any:
    import numpy

    return numpy.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
