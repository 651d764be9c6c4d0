"""Watches imports: tells installed code from the user's own, and runs a hook once a given module has loaded."""

from __future__ import annotations

import contextlib
import functools
import glob
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any, Optional

STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

#: Changes to an environment. None removes a variable.
Changes = dict[str, Optional[str]]
Search = Callable[..., Optional[ModuleSpec]]

_machinery = vars(importlib)["_bootstrap"]
#: Python's own search of `sys.meta_path` for a module.
search: Search = _machinery._find_spec
#: Flexor's package counts as installed even where it is editable.
_FLEXOR = "/python/flexor/"


def is_installed(path: str | None) -> bool:
    """Whether the file belongs to an installed package. One installed as editable is the user's own code."""
    if path is None:
        return False
    return "/site-packages/" in path or "/dist-packages/" in path or _FLEXOR in path or path.startswith(_in_targets())


def is_users_own(path: str | None) -> bool:
    """Whether the file is the user's code. Modules that a library generates in a temporary folder are not."""
    if path is None or is_installed(path) or path.startswith(STANDARD_LIBRARY):
        return False
    is_generated = os.path.basename(path).startswith("_remote_module_")
    return not is_generated


def location(spec: ModuleSpec | None) -> str | None:
    """The file of a module, or a folder of a namespace package."""
    if spec is None:
        return None
    return spec.origin if spec.has_location else next((f"{p}/" for p in spec.submodule_search_locations or ()), None)


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> Changes:
    """What turns one environment into the other."""
    return {name: after.get(name) for name in {*before, *after} if before.get(name) != after.get(name)}


def apply(changed: Mapping[str, str | None]) -> None:
    """Make these changes to the process's environment."""
    for name, value in changed.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        apply(before)


def with_parents(modules: Iterable[str]) -> set[str]:
    """The modules, and the packages that they lie in."""
    found: set[str] = set()
    for name in modules:
        while name and name not in found:
            found.add(name)
            name = name.rpartition(".")[0]
    return found


def modules_named(names: Iterable[str]) -> dict[str, ModuleType]:
    """Those entries of `sys.modules` that are modules. Libraries put other objects there too."""
    return {name: sys.modules[name] for name in names if issubclass(type(sys.modules.get(name)), ModuleType)}


def namespace_of(owner: object) -> dict[str, Any]:
    """`vars(owner)`, without loading a lazy module or a proxy."""
    base: Any = type if issubclass(type(owner), type) else object
    try:
        return base.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def replace_search(replacement: Search) -> None:
    """Have real imports look for modules with `replacement`.

    Unlike a finder, it comes before all hooks that the script adds, and `importlib.util.find_spec` does not call it.
    """
    _machinery._find_spec = replacement


@contextlib.contextmanager
def replacing_search(replacement: Search) -> Iterator[None]:
    replace_search(replacement)
    try:
        yield
    finally:
        replace_search(search)


class Watcher:
    """A finder for `sys.meta_path` that reports imports, and runs a module's hook once it has loaded."""

    def __init__(self, hooks: Mapping[str, Callable[[ModuleType], None]]) -> None:
        self.hooks = hooks
        #: Called for each import that is not merely a part of a library's own import.
        self.on_import: Callable[[str], None] | None = None

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self.hooks.keys() & sys.modules.keys():
            self.hooks[name](sys.modules[name])

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_import = sys._getframe(2).f_code.co_name != "find_spec"  # `importlib.util.find_spec` only looks.
        if self.on_import and is_import and not _is_inside_a_library_import(sys._getframe(1)):
            self.on_import(name)
        hook = self.hooks.get(name)
        spec = PathFinder.find_spec(name, path) if hook else None
        if hook is None or spec is None or spec.loader is None:
            return None

        loader = spec.loader

        def exec_module(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            loader.exec_module(module)
            hook(module)

        vars(loader)["exec_module"] = exec_module
        return spec


@functools.cache
def _in_targets() -> tuple[str, ...]:
    """The packages and modules that `pip install --target` has put into folders of PYTHONPATH."""
    found: set[str] = set()
    folders = [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    for folder in folders:
        is_usual = folder.endswith(("/site-packages", "/dist-packages"))
        for record in () if is_usual else glob.glob(f"{glob.escape(folder)}/*.dist-info/RECORD"):
            with contextlib.suppress(OSError), open(record, encoding="utf-8", errors="replace") as lines:
                files = [line.partition(",")[0] for line in lines if "," in line]
                found.update(
                    os.path.join(folder, "".join(file.partition("/")[:2])) for file in files if file[:1].isidentifier()
                )
    return tuple(found)


def _is_inside_a_library_import(frame: FrameType | None) -> bool:
    while frame is not None:
        path = frame.f_code.co_filename
        is_library = is_installed(path) or path.startswith(STANDARD_LIBRARY)
        if is_library and frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__":
            return True
        frame = frame.f_back
    return False
