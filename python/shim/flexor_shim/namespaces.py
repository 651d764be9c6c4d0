"""Keeps copies of modules' namespaces, to tell what an import or the script has changed in them."""

from __future__ import annotations

import builtins
import operator
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from . import imports

ABSENT: Any = object()
_PLAIN_DATA = (bool, int, float, str, bytes, type(None))
_HEAP_TYPE = 1 << 9
#: A script may replace these, as PyTorch and Flexor themselves do, with no effect on what an import defines.
_IGNORED = {"sys.stdout", "sys.stderr", "sys.excepthook", "sys.unraisablehook", "tempfile.tempdir", "builtins._"}


class Namespace:
    """A module, class, object or container, with a copy of what it held when the standby last looked."""

    def __init__(self, owner: Any, label: str, is_strict: bool) -> None:
        self.owner = owner
        self.label = label
        #: Whether its private data and the insides of its containers count.
        self.is_strict = is_strict
        self.is_container = issubclass(type(owner), (dict, list, set))
        self.copy = dict(self.contents())

    def contents(self) -> Mapping[Any, Any]:
        kind = type(self.owner)
        if kind is dict:
            return self.owner  # type: ignore[no-any-return]
        if issubclass(kind, dict):
            return dict(dict.items(self.owner))
        if kind is list:
            return dict(enumerate(self.owner))
        if kind is set:
            return dict.fromkeys(self.owner)
        return imports.namespace_of(self.owner)

    def changed_keys(self) -> list[Any]:
        live = dict(self.contents())
        if len(live) == len(self.copy) and all(map(operator.is_, live.values(), self.copy.values())):
            return []
        return [key for key in {*live, *self.copy} if live.get(key, ABSENT) is not self.copy.get(key, ABSENT)]

    def refresh(self) -> list[Binding]:
        """Bring the copy up to date. If this is a module, return what had changed."""
        keys = self.changed_keys()
        before = self.copy
        if keys:
            self.copy = dict(self.contents())
        if not issubclass(type(self.owner), ModuleType):
            return []
        return [Binding(self, key, before.get(key, ABSENT), self.copy.get(key, ABSENT)) for key in keys]

    def bind(self, key: str, value: object) -> None:
        """Set or remove an attribute of a module, and in the copy too, so that it does not count as a change."""
        for contents in imports.namespace_of(self.owner), self.copy:
            if value is ABSENT:
                contents.pop(key, None)
            else:
                contents[key] = value


class Binding(NamedTuple):
    """An attribute that an import set in a module that was already loaded."""

    namespace: Namespace
    key: str
    before: Any
    after: Any

    def is_a_setting(self) -> bool:
        """Whether it is a public value in a package that the script may look at."""
        return self.namespace.is_strict and not self.key.startswith("_") and type(self.after) in _PLAIN_DATA


class Baseline:
    """The namespaces of all modules, and of whatever else an import has been seen to use.

    Reading an object in a fork copies its page, so an import is compared only with what its code could have reached.
    """

    def __init__(self, scripts_packages: Collection[str]) -> None:
        self._scripts_packages = scripts_packages
        self._namespaces: dict[int, Namespace] = {}
        self._modules_by_file: dict[str, str] = {}
        self.add_modules(list(sys.modules))

    def add_modules(self, names: Iterable[str]) -> None:
        for name, module in imports.modules_named(names).items():
            namespace = self._add(module, name, self._is_strict(name))
            self._modules_by_file[str(namespace.copy.get("__file__"))] = name

    def modules_in(self, files: Iterable[str]) -> list[str]:
        return [self._modules_by_file[file] for file in files if file in self._modules_by_file]

    def update(self, modules: Iterable[str], names: set[str], own: Collection[str]) -> tuple[Uses, list[Binding]]:
        """Refresh every namespace that an import could have reached from `modules`, by the attribute `names`.

        Its `own` modules are left out. Return what it may have read, and what it has changed in other modules.
        """
        pending = [each for name in modules for each in self._namespaces_in(sys.modules.get(name), name, False, own)]
        keys: dict[Namespace, list[Any]] = {}
        bindings = []
        while pending:
            namespace = pending.pop()
            if namespace in keys:
                continue
            bindings += namespace.refresh()
            named = list(names.intersection(namespace.copy))
            keys[namespace] = list(namespace.copy) if namespace.is_container else named
            for key in named:
                pending += self._namespaces_in(
                    namespace.copy[key], f"{namespace.label}.{key}", namespace.is_strict, own
                )
            if type(namespace.owner).__name__ == "ConfigModuleInstance":  # Such as `torch._inductor.config`.
                entries = namespace.copy.get("_config", {})
                pending += [
                    self._add(entries[key], f"{namespace.label}.{key}", False) for key in names & entries.keys()
                ]
        return Uses(keys, names), bindings

    def _namespaces_in(self, value: Any, label: str, is_strict: bool, own: Collection[str]) -> Iterator[Namespace]:
        kind = type(value)
        if issubclass(kind, ModuleType):
            name = str(imports.namespace_of(value).get("__name__", label))
            if name not in own:
                yield self._add(value, name, self._is_strict(name))
        elif issubclass(kind, type):
            for base in value.__mro__:
                if base.__flags__ & _HEAP_TYPE and (home := defining_module(base)) not in own:
                    yield self._add(base, f"{home}.{base.__name__}", self._is_strict(home))
        elif any(value is each for each in (sys.modules, sys.path, sys.meta_path, vars(builtins))):
            return  # Libraries keep aliases of these, which have checks of their own.
        elif is_strict and (issubclass(kind, dict) or kind in (list, set) or self._is_plain_object(value)):
            yield self._add(value, label, True)

    def _is_strict(self, module: str) -> bool:
        """Only a package that the script imports can have been configured. PyTorch's own state changes in any run."""
        package = module.partition(".")[0]
        file = imports.namespace_of(sys.modules.get(package)).get("__file__")
        return package in self._scripts_packages and package != "torch" and imports.is_installed(file)

    def _is_plain_object(self, value: object) -> bool:
        home = defining_module(type(value))
        has_attributes = type(value).__dictoffset__ != 0 and type(value) is not FunctionType
        return has_attributes and (self._is_strict(home) or home in ("types", "argparse"))

    def _add(self, owner: object, label: str, is_strict: bool) -> Namespace:
        if id(owner) not in self._namespaces:
            self._namespaces[id(owner)] = Namespace(owner, label, is_strict)
        return self._namespaces[id(owner)]


class Uses:
    """The entries of other modules, and of their classes and data, that an import may have read."""

    def __init__(self, keys: dict[Namespace, list[Any]], names: set[str]) -> None:
        self._keys = keys
        self._names = names

    def first_change(self) -> str | None:
        """The name of one that the script has changed, added or removed."""
        for namespace, keys in self._keys.items():
            live = namespace.contents()
            copy = namespace.copy
            is_same = all(map(operator.is_, map(live.get, keys), map(copy.get, keys)))
            if is_same and len(live) == len(copy):
                continue
            added = live.keys() - copy.keys() if namespace.is_container else (self._names & live.keys()) - copy.keys()
            for key in added if is_same else namespace.changed_keys():
                if self._matters(namespace, key, live.get(key, ABSENT)):
                    return f"{namespace.label}.{key}" if key in self._names else namespace.label
        return None

    def _matters(self, namespace: Namespace, key: Any, value: Any) -> bool:
        before = namespace.copy.get(key, ABSENT)
        if namespace.is_container:
            # A private dict that gains keys of which the import knows nothing is a cache.
            is_private = namespace.label.rpartition(".")[2].startswith("_")
            return key in self._names or not (is_private and issubclass(type(namespace.owner), dict))
        if (
            key not in self._names
            or f"{namespace.label}.{key}" in _IGNORED
            or defining_module(value).startswith("flexor_shim.")
            or _is_flexors_wrapper(value, before)
        ):
            return False
        if before is ABSENT and _is_loaded_on_demand(namespace, key, value):
            return False
        if not namespace.is_strict and _is_own_wrapper(namespace, value):
            return False
        if not key.startswith("_") or (callable(before) and callable(value)):
            return True
        return namespace.is_strict and _is_new_data(before, value)


def defining_module(value: Any) -> str:
    """The module that is or defines `value`, or that defines its class."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        return str(imports.namespace_of(value).get("__name__"))
    if kind is FunctionType:
        return str(value.__globals__.get("__name__"))
    return str(imports.namespace_of(value if issubclass(kind, type) else kind).get("__module__", "builtins"))


def _is_loaded_on_demand(namespace: Namespace, key: str, value: object) -> bool:
    """Whether a new attribute is a submodule, or one that a lazy module has fetched."""
    is_lazy = "__getattr__" in namespace.copy or hasattr(type(namespace.owner), "__getattr__")
    home = sys.modules.get(defining_module(value))
    is_installed = home is None or not imports.is_users_own(imports.namespace_of(home).get("__file__"))
    return sys.modules.get(f"{namespace.label}.{key}") is value or (is_lazy and is_installed)


def _is_own_wrapper(namespace: Namespace, value: object) -> bool:
    """Whether a package has patched itself, as `torch.compile` wraps `nn.Module.__init__`."""
    is_closure = type(value) is FunctionType and value.__closure__ is not None
    return is_closure and defining_module(value).partition(".")[0] == namespace.label.partition(".")[0]


def _is_flexors_wrapper(value: Any, before: object) -> bool:
    """Whether it is the original function inside wrappers of Loop's, which pass each call on."""
    while defining_module(value).startswith("flexor.") and hasattr(value, "__wrapped__"):
        value = value.__wrapped__
        if value is before:
            return True
    return False


def _is_new_data(before: object, value: object) -> bool:
    """Libraries renew their locks, empty their caches and note their process id after a fork, which is no change."""
    if type(value) in (dict, list, set):
        return bool(value)
    return type(value) in _PLAIN_DATA and value != os.getpid() and not (type(before) is type(value) and before == value)
