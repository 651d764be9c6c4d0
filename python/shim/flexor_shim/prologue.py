"""Reads the script, without running it, for its prologue: the imports that it makes before any code that has effects.

Nothing can have patched or installed anything before those, so the standby makes them at once, and the first round is
warm too. It learns all later imports from the workers.
"""

from __future__ import annotations

import ast
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder

from . import command_line, libraries
from .imports import STANDARD_LIBRARY, is_installed, location

MENTIONS_SAVING = re.compile(r"save|checkpoint|trainer", re.IGNORECASE)
#: Calls and decorators that change nothing that an import depends on, or only what every worker checks.
HARMLESS_CALL = re.compile(
    r"(logging\.(getLogger|get_logger)|os\.(environ\.get|getenv|path\.\w+)|sys\.path\.(insert|append)|re\.compile"
    r"|time\.(time|monotonic|perf_counter)"
    r"|(pathlib\.)?Path(\(.*\)(\.\w+)*\.(resolve|absolute|with_name))?|(dataclasses\.)?(dataclass|field)"
    r"|(typing\.)?TypeVar|(collections\.)?namedtuple|(contextlib\.)?contextmanager|(abc\.)?abstractmethod"
    r"|(functools\.)?(cache|lru_cache|cached_property|partial)|torch\.(no_grad|inference_mode)"
    r"|staticmethod|classmethod|property|str|int|float|bool|len|list|tuple|set|dict|range|object)"
)
HARMLESS_STATEMENT = re.compile(r"warnings\.(filterwarnings|simplefilter)\('ignore'.*")
#: Anywhere in the script, these may change what a later import does.
MAY_PATCH = re.compile(r"environ\.(setdefault|update|pop)|putenv|setattr|patch|set_default_")


class Prologue:
    """Follows the top level of the script, and of the user's modules that it imports."""

    def __init__(self) -> None:
        #: The prologue's imports of installed modules in order, each with the script's changes to the environment.
        self.imports: dict[str, dict[str, str]] = {}
        #: Those changes at the prologue's end.
        self.env: dict[str, str] = {}
        #: The packages that the script imports anywhere.
        self.packages: set[str] = set()
        self.may_save = False
        self._may_patch = False
        self._in_prologue = True
        self._seen: set[str] = set()
        #: The files that the prologue lies in, and when each was last changed.
        self._files: dict[str, int | None] = {}

        module = command_line.argument_of("-m")
        code = command_line.argument_of("-c")
        if module is not None:
            self._import(module, main=True)
        elif code is not None:
            self._source(code.encode(errors="replace"), "", main=True)
        else:
            script = sys.argv[0]
            self._file(os.path.join(script, "__main__.py") if os.path.isdir(script) else script, "", main=True)

    def plan(self) -> list[dict[str, object]]:
        """What to import before the first round."""
        plan = [{"target": target, "env": env, "follows_code": False} for target, env in self.imports.items()]
        for package, module in libraries.IMPORTED_LATER.items():
            if package in self.imports and not self._may_patch:
                plan.append({"target": module, "env": None, "follows_code": True})
        return plan

    def is_outdated(self) -> bool:
        """Whether an edit has changed the prologue."""
        is_edited = any(_changed_at(path) != then for path, then in self._files.items())
        return is_edited and list(Prologue().imports.items())[: len(self.imports)] != list(self.imports.items())

    def _import(self, name: str, names: tuple[str, ...] = (), main: bool = False) -> bool:
        """Follow `import name`, or `from name import names`. False if there is no such module."""
        path = None
        parts = name.split(".")
        packages = [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]
        if parts[0] in sys.builtin_module_names:
            return True
        for package in packages:
            spec = _find(package, path)
            origin = location(spec)
            if spec is None or origin is None:
                return False
            if is_installed(origin) and not main:
                for target in [*packages, f"{name}:{','.join(names)}"] if names else packages:
                    if self._in_prologue:
                        self.imports.setdefault(target, dict(self.env))
                return True
            if origin.startswith(STANDARD_LIBRARY) and not is_installed(origin):
                return True
            path = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
            self._file(origin, spec.parent or "", main and package == name and path is None)
            if path is None:
                return True
        if main:
            self._import(f"{name}.__main__", main=True)
        for each in names:
            self._import(f"{name}.{each}")
        return True

    def _file(self, path: str, package: str, main: bool) -> None:
        if path in self._seen or path.endswith("/"):
            return
        self._seen.add(path)
        if self._in_prologue:
            self._files[path] = _changed_at(path)
        try:
            with open(path, "rb") as file:
                self._source(file.read(), package, main)
        except OSError:
            self._in_prologue = False

    def _source(self, source: bytes, package: str, main: bool) -> None:
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):  # Native code, or an error that the worker will report.
            self._in_prologue = False
            return
        self.may_save |= any(MENTIONS_SAVING.search(name) for name in _names(tree))
        self.packages.update(module.partition(".")[0] for module in _imported_modules(tree))
        self._block(tree.body, package, main)

    def _block(self, statements: list[ast.stmt], package: str, main: bool, is_optional: bool = False) -> None:
        for statement in statements:
            is_known = True
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    if not (self._import(alias.name) or is_optional):
                        self._in_prologue = False
            elif isinstance(statement, ast.ImportFrom):
                parent = package.rsplit(".", statement.level - 1)[0] if statement.level else ""
                module = ".".join(filter(None, [parent, statement.module]))
                is_known = self._import(module, tuple(alias.name for alias in statement.names)) or is_optional
            elif isinstance(statement, ast.Try):
                self._block(statement.body, package, main, is_optional=True)
                is_known = all(map(_is_harmless, [*statement.handlers, *statement.orelse, *statement.finalbody]))
            elif isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
                self._block(statement.body if main else statement.orelse, package, main)
            elif isinstance(statement, ast.If) and ast.unparse(statement.test).endswith("TYPE_CHECKING"):
                self._block(statement.orelse, package, main)
            elif not (self._in_prologue and self._follow_environment(statement)):
                is_known = _is_harmless(statement)
                self._may_patch = self._may_patch or any(map(_may_patch, ast.walk(statement)))
            self._in_prologue = self._in_prologue and is_known

    def _follow_environment(self, statement: ast.stmt) -> bool:
        """Track a statement that puts a constant in `os.environ`. False for any other."""
        if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
            [target] = statement.targets
            if isinstance(target, ast.Subscript) and ast.unparse(target.value) in ("os.environ", "environ"):
                return self._set([target.slice, statement.value], overwrite=True)
        call = statement.value if isinstance(statement, ast.Expr) else None
        if isinstance(call, ast.Call) and ast.unparse(call.func) in ("os.environ.setdefault", "environ.setdefault"):
            return self._set(call.args, overwrite=False)
        return False

    def _set(self, arguments: list[ast.expr], overwrite: bool) -> bool:
        texts = [each.value for each in arguments if isinstance(each, ast.Constant) and isinstance(each.value, str)]
        if len(texts) == 2 and (overwrite or (texts[0] not in os.environ and texts[0] not in self.env)):
            self.env[texts[0]] = texts[1]
        return len(texts) == 2


def _is_harmless(node: ast.AST) -> bool:
    """Whether running it only binds names of the script's own."""
    children: list[ast.AST] = list(ast.iter_child_nodes(node))
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
        children = [node.args, *getattr(node, "decorator_list", ())]
    called = [each for each in getattr(node, "decorator_list", ()) if not isinstance(each, ast.Call)]
    if isinstance(node, ast.Call):
        if HARMLESS_STATEMENT.fullmatch(ast.unparse(node)):
            return True
        called = [node.func]
    is_store = isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load)
    if is_store or isinstance(node, (ast.Import, ast.ImportFrom, ast.With, ast.AugAssign)):
        return False
    return all(HARMLESS_CALL.fullmatch(ast.unparse(each)) for each in called) and all(map(_is_harmless, children))


def _may_patch(node: ast.AST) -> bool:
    if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
        return ast.unparse(node).startswith(("torch.", "os.", "sys.", "builtins.", "nn.", "F.", "environ"))
    return isinstance(node, ast.Call) and MAY_PATCH.search(ast.unparse(node.func)) is not None


def _find(name: str, path: list[str] | None) -> ModuleSpec | None:
    try:
        return PathFinder.find_spec(name, path) if name else None
    except (ImportError, KeyError):  # KeyError: a namespace package inside a package that has not been imported.
        return None


def _changed_at(path: str) -> int | None:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return None


def _imported_modules(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module


def _names(tree: ast.AST) -> set[str]:
    return {getattr(node, "attr", None) or getattr(node, "id", "") for node in ast.walk(tree)}
