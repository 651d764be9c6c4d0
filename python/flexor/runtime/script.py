"""Inspects the script that is calling Flexor: its frames, their variables and their syntax."""

import ast
import functools
import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_NOT_CALLERS = {"flexor", "torch", *sys.stdlib_module_names}


def callers() -> Iterator[FrameType]:
    """The frames outside Flexor, PyTorch and Python's own library. The innermost comes first."""
    frame = inspect.currentframe()
    while frame is not None:
        if _package_of(frame) not in _NOT_CALLERS:
            yield frame
        if _package_of(frame) == "__main__" and frame.f_code.co_name == "<module>":
            return
        frame = frame.f_back


def frames() -> Iterator[FrameType]:
    """The callers, without those in installed libraries. The script itself may be installed, and still counts."""
    own = ("__main__", (getattr(sys.modules["__main__"], "__package__", None) or "").partition(".")[0])
    for frame in callers():
        if _package_of(frame) in own or not re.search("(site|dist)-packages", frame.f_code.co_filename):
            yield frame


def variables(frame: FrameType) -> dict[str, Any]:
    own = frame.f_locals
    found = dict(own)
    # Before Python 3.13 a function's frame keeps a copy, which would keep a model alive that the script deletes.
    is_copy = sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(own) <= 3:  # Otherwise the script holds it too, from `locals()`.
        for name in own.keys() & {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}:
            del own[name]
    return found


def is_retry(loop: ast.AST, nodes: list[ast.AST]) -> bool:
    """Whether `loop`, one of the `nodes`, retries: by its variable's name, or by a `try` and a way out."""
    if isinstance(loop, ast.For | ast.comprehension) and ast.unparse(loop.target).strip("_") in ("attempt", "retry"):
        return True
    if not isinstance(loop, ast.For | ast.While):
        return False
    return any(isinstance(each, ast.Try) and each.handlers for each in nodes[nodes.index(loop) :]) and _leaves(loop)


def nodes_around(frame: FrameType) -> list[ast.AST]:
    """The syntax nodes around the frame's line, from its function inwards. Code with no file has none."""
    code = frame.f_code
    nodes: list[ast.AST] = []
    for node in _spanning(_tree_of(code.co_filename), frame.f_lineno):
        is_function = isinstance(node, _FUNCTIONS) and getattr(node, "name", "<lambda>") == code.co_name
        nodes = [node] if is_function else [*nodes, node]
    return nodes


def function_of(code: CodeType) -> ast.FunctionDef | None:
    """The syntax tree of a function. The first line of its `code` may be that of a decorator."""
    functions = (it for it in ast.walk(_tree_of(code.co_filename)) if isinstance(it, ast.FunctionDef))
    later = [it for it in functions if it.name == code.co_name and it.lineno >= code.co_firstlineno]
    return min(later, key=lambda it: it.lineno, default=None)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _leaves(parent: ast.AST) -> bool:
    """Whether it has a `break` or a `return`, outside inner loops and functions."""
    children = [
        each for each in ast.iter_child_nodes(parent) if not isinstance(each, (ast.For, ast.While, *_FUNCTIONS))
    ]
    return any(isinstance(each, ast.Break | ast.Return) or _leaves(each) for each in children)


def _spanning(parent: ast.AST, line: int) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(parent):
        if getattr(node, "lineno", line) <= line <= getattr(node, "end_lineno", line):
            yield node
            yield from _spanning(node, line)


@functools.lru_cache(maxsize=8)
def _tree_of(filename: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):  # The file has been edited since it ran.
        return ast.Module([], [])
