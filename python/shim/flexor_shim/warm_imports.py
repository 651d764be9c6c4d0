"""In a worker, hides what the standby has imported until the script imports it, and checks it at that moment."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import os
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

from . import agent, imports, libraries
from .namespaces import ABSENT
from .preload import Preload

#: What an import sets on a module that has none, such as the lazy one that transformers puts in its own place.
_SET_FROM_SPEC = ("__spec__", "__loader__", "__package__")


class WarmImports(Loader):
    """Answers the script's imports with the modules that are already there."""

    def __init__(self, preloads: Sequence[Preload]) -> None:
        self._hidden = {name: preload for preload in preloads for name in preload.modules}
        self._revealed: set[Preload] = set()
        self._path = list(sys.path)
        self._finders = list(sys.meta_path)
        self._lock = _thread.RLock()
        self._is_exiting = False
        for name in self._hidden:
            sys.modules.pop(name, None)
        for preload in reversed(preloads):
            for binding in preload.bindings:
                if binding.namespace.copy.get(binding.key) is binding.after:
                    binding.namespace.bind(binding.key, binding.before)

    def install(self) -> None:
        imports.replace_search(self._search)
        # Hidden packages have exit handlers too, which may import. This one runs before them.
        atexit.register(setattr, self, "_is_exiting", True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        with self._lock:
            self._reveal(spec.loader_state)
        module = sys.modules[spec.name]
        namespace = imports.namespace_of(module)
        spec.loader_state = {name: namespace.get(name, ABSENT) for name in _SET_FROM_SPEC}
        return module

    def exec_module(self, module: ModuleType) -> None:
        """The module has already run. It only needs back what the spec from `_search` has replaced."""
        namespace = imports.namespace_of(module)
        if getattr(namespace.get("__spec__"), "loader", None) is self:
            for name, value in namespace["__spec__"].loader_state.items():
                if value is ABSENT:
                    namespace.pop(name, None)
                else:
                    namespace[name] = value

    def _search(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if preload := self._hidden.get(name):
            return ModuleSpec(name, self, loader_state=preload)
        return imports.search(name, path, target)

    def _reveal(self, preload: Preload) -> None:
        if preload in self._revealed:
            return
        for needed in preload.needs:
            self._reveal(needed)
        if not self._is_exiting:
            if path := preload.changed_file():
                restart_without(preload, f"depends on {path}, which has changed", not preload.follows_code)
            if why := preload.mismatch(self._path, self._finders):
                restart_without(preload, why, is_by_script=True)

        self._revealed.add(preload)
        sys.modules.update(preload.modules)
        sys.modules.update(preload.replaced)
        for name in preload.modules:
            del self._hidden[name]
        for binding in preload.bindings:
            if imports.namespace_of(binding.namespace.owner).get(binding.key, ABSENT) is binding.before:
                binding.namespace.bind(binding.key, binding.after)
        imports.apply(preload.writes)
        libraries.finish_import(preload.modules)
        for stream, output in enumerate(preload.trace.output, start=1):
            if output:
                with contextlib.suppress(OSError):
                    os.write(stream, output)


def restart_without(preload: Preload, why: str, is_outdated: bool = False, is_by_script: bool = False) -> NoReturn:
    """An import cannot be undone, so have the agent start the round again with workers that make it themselves.

    If the standby `is_outdated`, a new one may make the import ahead again. Other pods are told of a mismatch that
    `is_by_script`, and not of one in this pod's files.
    """
    cause = {"why": why, "is_outdated": is_outdated, "is_by_script": is_by_script}
    agent.send_and_wait("import_mismatch", target=preload.target, seconds=preload.seconds, **cause)
    os._exit(1)
