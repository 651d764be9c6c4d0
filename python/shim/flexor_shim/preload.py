"""Imports a module ahead of the script, and keeps what a worker needs to tell whether its own import would differ."""

from __future__ import annotations

import importlib
import os
import sys
import time
from collections.abc import Callable, Collection, Iterable
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from types import ModuleType
from typing import Any

from . import forks, imports, libraries, settings
from .imports import Changes, location
from .namespaces import Baseline, Binding, Uses, defining_module
from .rng import RngWatch
from .tracing import Trace, watch_modules

_VOLATILE_FOLDERS = ("/proc/", "/sys/", "/dev/")


class UnsafeImport(Exception):
    """An import has left this process unsafe to fork workers from."""


class Preload:
    """One import that was made ahead.

    `target` is a module, or `module:a,b` for `from module import a, b`.
    """

    def __init__(self, target: str, follows_code: bool, on_search: Callable[[str], None]) -> None:
        self.target = target
        #: Whether more than imports and definitions may run before it in a worker.
        self.follows_code = follows_code
        self.trace = Trace(on_search)
        self.seconds = 0.0
        #: What it added to `sys.modules`, apart from the standard library.
        self.modules: dict[str, ModuleType] = {}
        #: What it replaced there. transformers, for one, runs its own `__init__` a second time.
        self.replaced: dict[str, ModuleType] = {}
        #: The earlier preloads whose modules it imports.
        self.needs: list[Preload] = []
        #: What it did to the rest of the process, which a worker sees only once it makes the import.
        self.bindings: list[Binding] = []
        self.writes: Changes = {}

        self._environment: dict[str, str] = {}
        self._prefixes: tuple[str, ...] = ()
        self._files: dict[str, object] = {}
        self._reused: dict[str, object] = {}
        self._absent: list[str] = []
        self._uses: Uses | None = None
        self._settings: list[settings.Setting] = []

    def load(self, baseline: Baseline, varying: Collection[str], changed_settings: Collection[str]) -> None:
        """Make the import, for workers that differ in the `varying` variables and have changed those settings."""
        known = dict(sys.modules)
        logger = _root_logger()
        rngs = RngWatch()
        self._environment = dict(os.environ)
        began = time.monotonic()
        try:
            variables = imports.variables_set(libraries.FORK_SAFE_VARIABLES)
            with variables, libraries.counting_gpus_in_a_fork(), self.trace.recording(self.follows_code):
                _import(self.target)
        except BaseException as error:
            raise UnsafeImport(f"raises {error!r} when it is imported ahead") from error
        finally:
            self.seconds = time.monotonic() - began

        if per_worker := sorted(self.trace.variables.intersection(varying)):
            raise UnsafeImport(f"reads {per_worker[0]} as it is imported")
        for name, spec in self.trace.found.items():
            if imports.is_users_own(location(spec)):
                raise UnsafeImport(f"imports the script's own module {name}")
        if _root_logger() != logger:
            raise UnsafeImport("configures logging as it is imported")
        if generator := rngs.finish():
            raise UnsafeImport(f"seeds or uses the random generator of {generator} as it is imported")
        if forks.has_other_threads():
            raise UnsafeImport("starts a thread or an accelerator as it is imported")
        if forks.has_children():
            raise UnsafeImport("starts a process as it is imported")

        loaded = [name for name in sys.modules if name not in known]
        self.replaced = {name: new for name, old in known.items() if (new := sys.modules.get(name, old)) is not old}
        self._note_modules(loaded)
        libraries.fill_caches(loaded)
        self._note_uses(baseline)
        if rngs.has_drawn():
            self._settings.append(settings.RANDOM_STATE)
        for setting in self._settings:
            if setting.description in changed_settings:
                raise UnsafeImport(_depends_on(setting))
        if self._keeps_the_environment():
            raise UnsafeImport("keeps a copy of the environment as it is imported")
        baseline.add_modules([*loaded, *self.replaced])
        watch_modules([*loaded, *self.replaced])

    def reads(self, variable: str) -> bool:
        if variable in libraries.FORK_SAFE_VARIABLES:
            return False
        is_native = variable.startswith(self._prefixes) and not variable.startswith(libraries.READ_LATER)
        return is_native or variable in self.trace.variables

    def changed_file(self) -> str | None:
        return next((path for path, signature in self._files.items() if _signature(path) != signature), None)

    def mismatch(self, search_path: list[str], finders: Collection[object]) -> str | None:
        """Why an import made now might differ, in a worker that began with that path and those finders."""
        for name in filter(self.reads, imports.changes(self._environment, os.environ)):
            return f"reads {name}, which the script sets"
        for name in filter(sys.modules.__contains__, [*self.modules, *self._absent]):
            return f"imports {name}, which the script puts in sys.modules"
        for name, file in self._reused.items():
            if _file_of(name) != file:
                return f"imports {name}, which the script replaces in sys.modules"
        if package := self._shadowed_package(search_path):
            return f"imports {package}, which the script's sys.path finds elsewhere"
        for finder in [each for each in sys.meta_path if each not in finders]:
            for name in self._absent:
                if hasattr(finder, "find_spec") and finder.find_spec(name, None):
                    return f"looks for {name}, which an import hook of the script's supplies"
        for setting in filter(settings.is_changed, self._settings):
            return _depends_on(setting)
        if self._uses and (attribute := self._uses.first_change()):
            return f"uses {attribute}, which the script changes"
        return None

    def _note_modules(self, loaded: list[str]) -> None:
        found = self.trace.found
        paths = {name: path for name, spec in found.items() if (path := location(spec))}
        installed = {name: path for name, path in paths.items() if imports.is_installed(path)}
        for name in loaded:
            if name in installed or imports.is_installed(_file_of(name.partition(".")[0])):
                self.modules[name] = sys.modules[name]
        self._absent = [name for name, spec in found.items() if spec is None and name not in sys.modules]
        self._reused = {name: _file_of(name) for name in self.trace.reused}
        self.writes = imports.changes(self._environment, os.environ)

        native = [name for name, path in installed.items() if path.endswith(tuple(EXTENSION_SUFFIXES))]
        if native:
            self._prefixes = (*libraries.NATIVE_PREFIXES, *{name.partition(".")[0].upper() + "_" for name in native})
        data = [
            path for path in self.trace.files if not path.endswith(".pyc") and not path.startswith(_VOLATILE_FOLDERS)
        ]
        folders = [folder + "/" for folder in map(str, sys.path) if imports.is_installed(folder + "/")]
        self._files = {path: _signature(path) for path in [*folders, *installed.values(), *data]}

    def _note_uses(self, baseline: Baseline) -> None:
        code = [each for each in self.trace.code if imports.is_installed(each.co_filename)]
        names = {name for each in code for name in each.co_names}
        names.update(constant for each in code for constant in each.co_consts if type(constant) is str)
        called = baseline.modules_in({each.co_filename for each in code})
        roots = imports.with_parents(["builtins", *self.trace.reused, *self.trace.found, *called])
        uses, bindings = baseline.update(roots, names, self.modules)
        self.bindings = [
            each for each in bindings if defining_module(each.after) in self.modules or each.is_a_setting()
        ]
        if self.follows_code:
            self._uses = uses
            self._settings = settings.used_by(code, imports.modules_named(self.modules).values())

    def _keeps_the_environment(self) -> bool:
        """Whether a module keeps a copy of `os.environ`. Only a copy reads FLEXOR_KEEPER, which no library knows."""
        modules = imports.modules_named(self.modules if "FLEXOR_KEEPER" in self.trace.variables else ()).values()
        values = (value for module in modules for value in imports.namespace_of(module).values())
        return any(type(value) is dict and "FLEXOR_KEEPER" in value for value in values)

    def _shadowed_package(self, search_path: list[str]) -> str | None:
        """A package that it looked for, and that a change of `sys.path` has put elsewhere."""
        changed = [os.fspath(entry) for entry in set(sys.path).symmetric_difference(search_path)]
        for name, spec in self.trace.found.items() if changed else ():
            if "." not in name and PathFinder.find_spec(name, changed):
                now = location(PathFinder.find_spec(name))
                then = location(spec)
                if (now and os.path.realpath(now)) != (then and os.path.realpath(then)):
                    return name
        return None


def is_needed(target: str) -> bool:
    """Whether `target` is an installed package's, and not yet loaded."""
    module, names = _parse(target)
    if module in sys.modules and imports.namespace_of(sys.modules[module]).keys() >= set(names):
        return False
    return imports.is_installed(location(PathFinder.find_spec(module.partition(".")[0])))


def _depends_on(setting: settings.Setting) -> str:
    return f"depends on {setting.description}, which the script changes"


def _parse(target: str) -> tuple[str, list[str]]:
    module, _, names = target.partition(":")
    return module, names.split(",") if names else []


def _import(target: str) -> None:
    module, names = _parse(target)
    try:
        importlib.import_module(module)
        __import__(module, fromlist=names)
    except ModuleNotFoundError as error:  # The script may only be trying whether it exists.
        if not f"{module}.".startswith(f"{error.name}."):
            raise


def _file_of(module: str) -> str | None:
    return imports.namespace_of(sys.modules.get(module)).get("__file__")


def _signature(path: str) -> object:
    """What changes when a file does, or when a package is installed in a folder."""
    try:
        if path.endswith("/"):
            return hash(frozenset(os.listdir(path)) - {"__pycache__"})
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def _root_logger() -> tuple[int, Iterable[Any]]:
    logging = sys.modules.get("logging")
    return (logging.root.level, list(logging.root.handlers)) if logging else (30, [])
