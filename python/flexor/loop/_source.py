"""The syntax of the script's functions."""

import ast
import functools
import linecache
from collections.abc import Iterator
from types import CodeType

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def nodes_around(code: CodeType, line: int) -> list[ast.AST]:
    """The nodes that span a line, from its function inwards. There are none for code that has no file."""
    nodes: list[ast.AST] = []
    for node in _spanning(_tree_of(code.co_filename), line):
        is_function = isinstance(node, _FUNCTIONS) and getattr(node, "name", "<lambda>") == code.co_name
        nodes = [node] if is_function else [*nodes, node]
    return nodes


def function_of(code: CodeType) -> ast.FunctionDef | None:
    """Its first line may be that of a decorator."""
    functions = (it for it in ast.walk(_tree_of(code.co_filename)) if isinstance(it, ast.FunctionDef))
    later = [it for it in functions if it.name == code.co_name and it.lineno >= code.co_firstlineno]
    return min(later, key=lambda it: it.lineno, default=None)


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
