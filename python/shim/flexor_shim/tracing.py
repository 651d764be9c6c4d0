"""Records what one import does in the standby: the variables and files that it reads, its imports, and its output."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import CodeType, FrameType, ModuleType
from typing import Any

from . import ROOT, imports, libraries

_current: Trace | None = None


class Trace:
    """The record of one import. `on_search` is called before each module is looked for."""

    def __init__(self, on_search: Callable[[str], None]) -> None:
        self.variables: set[str] = set()
        self.files: set[str] = set()
        #: The modules that it imported and that were already loaded.
        self.reused: set[str] = set()
        #: The modules that it looked for, in order. None is one that does not exist.
        self.found: dict[str, ModuleSpec | None] = {}
        #: For each of those, the module that was being imported at the time.
        self.importers: dict[str, str] = {}
        #: The top level of each module, or with `with_calls` all the code that ran.
        self.code: list[CodeType] = []
        self.output = [b"", b""]
        self._on_search = on_search

    @contextlib.contextmanager
    def recording(self, with_calls: bool) -> Iterator[None]:
        """Recording calls slows the import by about a third."""
        global _current
        profiler = importlib.import_module("_lsprof").Profiler() if with_calls else None
        with self._capturing_output(), self._tracing_variables(), imports.replacing_search(self._search):
            _current = self
            if profiler:
                profiler.enable(subcalls=False, builtins=False)
            try:
                yield
            finally:
                _current = None
                if profiler:
                    profiler.disable()
                    self.code = [entry.code for entry in profiler.getstats() if isinstance(entry.code, CodeType)]

    def _search(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        self.importers.setdefault(name, _module_being_imported(sys._getframe(1)))
        self._on_search(name)
        spec = imports.search(name, path, target)
        self.found[name] = spec
        return spec

    @contextlib.contextmanager
    def _tracing_variables(self) -> Iterator[None]:
        environ = type(os.environ)
        original = environ.__getitem__

        def traced(environment: os._Environ[str], name: str) -> str:
            if _module_being_imported(sys._getframe(1)) not in libraries.READS_RANK:
                self.variables.add(os.fsdecode(name))
            return original(environment, name)

        environ.__getitem__ = traced  # type: ignore[method-assign]
        try:
            yield
        finally:
            environ.__getitem__ = original  # type: ignore[method-assign]

    @contextlib.contextmanager
    def _capturing_output(self) -> Iterator[None]:
        originals = [os.dup(1), os.dup(2)]
        captures = [_anonymous_file(), _anonymous_file()]
        for stream, capture in enumerate(captures, start=1):
            os.dup2(capture, stream)
        try:
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            self.output = [os.pread(capture, os.fstat(capture).st_size, 0) for capture in captures]
            for stream, (original, capture) in enumerate(zip(originals, captures), start=1):
                os.dup2(original, stream)
                os.close(original)
                os.close(capture)


def start() -> None:
    """Prepare this process for tracing."""
    sys.addaudithook(_Auditor())
    watch_modules(list(sys.modules))


def watch_modules(names: Iterable[str]) -> None:
    """From now on, an import of one of these loaded modules counts as `reused`."""
    for name, module in imports.modules_named(names).items():
        spec = imports.namespace_of(module).get("__spec__")
        if isinstance(spec, ModuleSpec):
            vars(spec)["_initializing"] = _Sentinel(spec.name if spec.name in sys.modules else name)


def stop() -> None:
    """Python cannot remove an audit hook, so make it, and the sentinels, native functions that do nothing."""
    _Auditor.__call__ = {}.get  # type: ignore[method-assign,assignment]
    _Sentinel.__bool__ = False.__bool__  # type: ignore[method-assign,assignment]


class _Auditor:
    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec" and _current is not None and isinstance(arguments[0], CodeType):
            _current.code.append(arguments[0])
        elif event == "open" and _current is not None:
            path, _, flags = arguments
            if not isinstance(path, int) and flags & os.O_ACCMODE == os.O_RDONLY:
                _current.files.add(os.fsdecode(path))


class _Sentinel:
    """Notes an import of a loaded module. The import statement tests `__spec__._initializing` for truth."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __bool__(self) -> bool:
        if _current is not None:
            _current.reused.add(self.name)
        return False


def _anonymous_file() -> int:
    """`tempfile` would fix its folder before the script can choose one, and conda's Python has no `memfd_create`."""
    path = os.path.join(ROOT, f"output-{os.getpid()}")
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    return fd


def _module_being_imported(frame: FrameType | None) -> str:
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", "")) if frame else ""
